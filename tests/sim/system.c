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

/* Most worlds give each process a host, and so a link, of its own. In the others all share one. */
FAKE(getenv);
char *fake_getenv(const char *name) {
    bool has_own_host = sim.running && (sim.seed % 4 != 0 || scenario.network.link.send_rate > 0);
    return has_own_host && strcmp(name, "GRADWIRE_HOST") == 0 ? sim.running->name : NULL;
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
