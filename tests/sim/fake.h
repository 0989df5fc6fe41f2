/* Replaces a function for the whole program. CMakeLists.txt finds these two words at the start of a
 * line, and has the linker send every call from another file to fake_NAME. */
#pragma once

#define FAKE(name) __typeof__(name) fake_##name __asm__("__wrap_" #name)

/* The same, for a fake that calls the original as real_NAME. */
#define FAKE_AROUND(name)                                                                          \
    __typeof__(name) real_##name __asm__("__real_" #name);                                         \
    FAKE(name)
