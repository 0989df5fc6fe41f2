/* What the product asks of the operating system: the time, random ids, its environment and a log.
 */
#include <string.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/random.h"
#include "common/base/text.h"
#include "common/base/thread.h"
#include "tests/sim/fake.h"
#include "tests/sim/scenario.h"
#include "tests/sim/world.h"

/* Each machine was booted at another time, so their monotonic clocks cannot be compared. */
FAKE(clock_gettime);
int fake_clock_gettime(clockid_t clock, struct timespec *now) {
    int64_t uptime_s = clock == CLOCK_MONOTONIC ? (int64_t)sim.running->id * 977 : 0;
    *now = (struct timespec){uptime_s + sim.now_ms / 1000, sim.now_ms % 1000 * 1000000};
    return 0;
}

/* A process draws one id, for its session. So the ids in a plan lead back to the processes. */
FAKE(gw_random_id);
uint64_t fake_gw_random_id(void) {
    return sim.running->id;
}

/* Half of all worlds give each process a host, and so a link, of its own. In others all share one,
 * or the workers share up to three. */
FAKE(getenv);
char *fake_getenv(const char *name) {
    static char hosts[][2] = {"a", "b", "c"};
    if (!sim.running || strcmp(name, "GRADWIRE_HOST") != 0)
        return NULL;
    if (scenario.network.link.send_rate > 0 || sim.seed % 4 >= 2)
        return sim.running->name;
    if (sim.seed % 8 == 0)
        return NULL;
    return sim.running->role == SIM_SERVER
               ? sim.running->name
               : hosts[gw_random(sim.seed, sim.running->id) % (1 + sim.seed / 8 % GW_COUNT(hosts))];
}

FAKE(gw_usable_memory_bytes);
uint64_t fake_gw_usable_memory_bytes(void) {
    return 1024 * GW_MIB;
}

/* A worker's exchange then has one, two or three threads of each kind. */
FAKE(gw_usable_cores);
uint32_t fake_gw_usable_cores(void) {
    return (uint32_t)(2 + sim.seed / 4 % 3 * 2);
}

FAKE(gw_log);
void fake_gw_log(gw_log_level level, const char *format, ...) {
    if (!sim.is_traced)
        return;
    char line[1024];
    va_list arguments;
    va_start(arguments, format);
    gw_format_list(line, sizeof line, format, arguments);
    va_end(arguments);
    sim_print(sim.running, "%s", line);
}
