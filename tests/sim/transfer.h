/* The product's artifact transfers, without their pieces: one takes a while, and needs its source
 * in reach. A source's files are read only at the end, so they must stay as they are until then. */
#pragma once

void sim_transfers_begin(void);
