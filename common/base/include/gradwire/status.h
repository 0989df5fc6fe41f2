/* How every fallible Gradwire function reports a fault. */
#ifndef GRADWIRE_STATUS_H
#define GRADWIRE_STATUS_H

typedef enum gw_status {
    GW_OK = 0,
    GW_INVALID = 1,     /* bad input or a call out of order: trying again will not help */
    GW_UNREACHABLE = 2, /* a peer could not be reached, or was lost */
    GW_TIMEOUT = 3,     /* a wait reached its deadline */
    GW_EXHAUSTED = 4,   /* memory, disk or a stated limit ran out */
    GW_FAILED = 5       /* the job failed for any other reason */
} gw_status;

/* Filled in whenever a function returns a status other than GW_OK. */
typedef struct gw_error {
    gw_status status;
    char message[508]; /* one line, for the person who must act */
} gw_error;

#endif
