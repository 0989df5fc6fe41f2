/* A real coordinator and two servers, in the test's own process. */
#pragma once

#include "common/rpc/address.h"

gw_address_text gw_services_start(void); /* gives the coordinator's address */
void gw_services_stop(void);

/* Takes the first server away for good. */
void gw_services_lose_server(void);
