/* The Python package as a child process, for what only its libraries can do: tokenizers and the
 * hub. python/gradwire/_requests.py has the methods. For the main thread. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/types.h>

#include "common/base/error.h"

/* Starts as zeros. The process starts with the first call. */
typedef struct gw_python {
    pid_t pid;
    FILE *answers; /* a socket, which also takes the requests */
} gw_python;

/* Whether GRADWIRE_PYTHON names an interpreter, as the package's own `gradwire` command has it do.
 */
bool gw_python_is_available(void);

/* Takes `request`, the method's name and then its arguments; NULL, as json_pack gives for text that
 * is not UTF-8, is refused. Release `*result` even after a failure. */
gw_status gw_python_call(gw_python *python, json_t *request, json_t **result, gw_error *error);
void gw_python_stop(gw_python *python);
