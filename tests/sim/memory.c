#include "tests/sim/memory.h"

#include <errno.h>
#include <jansson.h>
#include <protobuf-c/protobuf-c.h>
#include <string.h>

#include "tests/sim/fake.h"
#include "tests/sim/world.h"

/* It lies just before the memory that it describes. */
typedef struct block {
    struct block *previous, *next;
    sim_process *owner;
    void *start; /* of the real allocation */
} block;

static block blocks = {&blocks, &blocks};

FAKE_AROUND(malloc);
FAKE_AROUND(realloc);
FAKE_AROUND(posix_memalign);
FAKE_AROUND(free);

static void *track(void *start, size_t offset, sim_process *owner) {
    SIM_REQUIRE(start, "out of memory");
    block *added = (block *)((char *)start + offset) - 1;
    *added = (block){&blocks, blocks.next, owner, start};
    blocks.next = blocks.next->previous = added;
    if (owner)
        owner->block_count++;
    return added + 1;
}

static block *untrack(void *memory) {
    block *gone = (block *)memory - 1;
    gone->previous->next = gone->next;
    gone->next->previous = gone->previous;
    if (gone->owner)
        gone->owner->block_count--;
    return gone;
}

void *sim_allocate(size_t bytes) {
    return track(real_malloc(sizeof(block) + bytes), sizeof(block), NULL);
}

void *sim_new(size_t count, size_t item_bytes) {
    return memset(sim_allocate(count * item_bytes), 0, count * item_bytes);
}

void sim_memory_adopt(void *memory) {
    ((block *)memory - 1)->owner = sim.running;
    sim.running->block_count++;
}

void *fake_malloc(size_t bytes) {
    return track(real_malloc(sizeof(block) + bytes), sizeof(block), sim.running);
}

void fake_free(void *memory) {
    if (memory)
        real_free(untrack(memory)->start);
}

FAKE(calloc);
void *fake_calloc(size_t count, size_t item_bytes) {
    return memset(fake_malloc(count * item_bytes), 0, count * item_bytes);
}

void *fake_realloc(void *memory, size_t bytes) {
    if (!memory)
        return fake_malloc(bytes);
    block *old = untrack(memory);
    sim_process *owner = old->owner;
    GW_ASSERT(old->start == old);
    return track(real_realloc(old, sizeof(block) + bytes), sizeof(block), owner);
}

FAKE(reallocarray);
void *fake_reallocarray(void *memory, size_t count, size_t item_bytes) {
    return fake_realloc(memory, count * item_bytes);
}

int fake_posix_memalign(void **memory, size_t alignment, size_t bytes) {
    size_t offset = GW_MAX(alignment, sizeof(block));
    void *start;
    if (real_posix_memalign(&start, alignment, offset + bytes) != 0)
        return ENOMEM;
    *memory = track(start, offset, sim.running);
    return 0;
}

FAKE(strdup);
char *fake_strdup(const char *text) {
    return memcpy(fake_malloc(strlen(text) + 1), text, strlen(text) + 1);
}

/* The linker cannot redirect the calls inside a shared library, so each is given our heap. */

static void *allocate_for_protobuf(void *context, size_t bytes) {
    return fake_malloc(bytes);
}

static void free_for_protobuf(void *context, void *memory) {
    fake_free(memory);
}

static ProtobufCAllocator protobuf_heap = {allocate_for_protobuf, free_for_protobuf};

FAKE_AROUND(protobuf_c_message_unpack);
ProtobufCMessage *fake_protobuf_c_message_unpack(const ProtobufCMessageDescriptor *type,
                                                 ProtobufCAllocator *heap, size_t size,
                                                 const uint8_t *bytes) {
    return real_protobuf_c_message_unpack(type, heap ? heap : &protobuf_heap, size, bytes);
}

FAKE_AROUND(protobuf_c_message_free_unpacked);
void fake_protobuf_c_message_free_unpacked(ProtobufCMessage *message, ProtobufCAllocator *heap) {
    real_protobuf_c_message_free_unpacked(message, heap ? heap : &protobuf_heap);
}

void sim_memory_begin(void) {
    json_set_alloc_funcs(fake_malloc, fake_free);
}

void sim_memory_require_freed(const sim_process *process) {
    SIM_REQUIRE(process->block_count == 0, "%s has leaked %zu blocks of memory", process->name,
                process->block_count);
}

void sim_memory_end(void) {
    for (block *each = blocks.next, *next; each != &blocks; each = next) {
        next = each->next;
        real_free(each->start);
    }
    blocks = (block){&blocks, &blocks};
}
