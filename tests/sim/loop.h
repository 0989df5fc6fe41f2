/* The product's event loop on the virtual clock. Its tasks and timers run as events of its process.
 */
#pragma once

#include "common/rpc/loop.h"
#include "tests/sim/world.h"

struct gw_loop {
    sim_process *process;
    bool is_running; /* while it is not, its creator owns its streams and timers */
    gw_task_queue tasks;
    gw_timer *timers; /* the earliest first */
    bool is_turn_due;
    sim_timer alarm;
    unsigned loans;
};
