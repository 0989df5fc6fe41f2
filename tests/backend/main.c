/* backend_check DEVICE [--large] [WORD...]
 *
 * Runs every case on a device, or those whose names begin with a WORD, and demands that it
 * - is close to the plain reference and to the CPU backend, or has the CPU's bits where it must;
 * - gives the same bits a second time, without asking the driver for memory;
 * - touches nothing beyond its outputs, and keeps none of the pool. */
#include <stdio.h>
#include <string.h>

#include "common/base/thread.h"
#include "tests/backend/trial.h"
#include "worker/backend/cpu/cpu.h"
#include "worker/backend/select.h"

#define SKIPPED 77 /* as CTest is told */

static gw_device *subject, *cpu, *reference;
static bool subject_is_cpu;

static bool run_on(gw_device *device, gw_precision precision, const backend_case *which, trial *t) {
    *t = (trial){.device = device};
    device->precision = precision;
    which->run(t, which->sizes);
    return trial_finish(t);
}

static bool agrees_with(gw_device *device, const char *name, const backend_case *which,
                        const trial *ours, double tolerance) {
    trial theirs;
    bool agrees = run_on(device, subject->precision, which, &theirs) &&
                  trial_agrees(ours, &theirs, name, tolerance);
    trial_free(&theirs);
    return agrees;
}

static uint64_t driver_allocations(void) {
    return gw_pool_measure(subject->memory).driver_allocations +
           gw_pool_measure(subject->pinned_memory).driver_allocations;
}

static bool passes(const backend_case *which, gw_precision precision) {
    double tolerance = precision == GW_BF16 ? 2e-2 : 2e-5;
    trial ours;
    gw_pool_trim(subject->memory);
    bool passed = run_on(subject, precision, which, &ours);
    uint64_t allocations = driver_allocations();
    passed &= agrees_with(subject, "its first run", which, &ours, 0);
    if (driver_allocations() != allocations || gw_pool_measure(subject->memory).in_use_bytes != 0) {
        puts("  a second run took memory from the driver, or some was not released");
        passed = false;
    }
    passed &=
        agrees_with(cpu, "the CPU", which, &ours, which->exact || subject_is_cpu ? 0 : tolerance);
    if (!which->large)
        passed &= agrees_with(reference, "the reference", which, &ours, tolerance);
    trial_free(&ours);
    printf("%s %s %s\n", passed ? "ok    " : "FAILED", precision == GW_BF16 ? "bf16" : "fp32",
           which->name);
    return passed;
}

/* A CPU subject has one thread, and the CPU beside it several. */
static gw_status open_devices(gw_device_choice choice, gw_error *error) {
    subject_is_cpu = choice.backend == GW_BACKEND_CPU;
    GW_TRY(gw_device_open(choice, 1, &subject, &(gw_device_survey){0}, error));
    GW_TRY(gw_cpu_create(GW_MAX(gw_usable_cores(), 2), &cpu, error));
    GW_TRY(gw_cpu_create(1, &reference, error));
    become_reference(reference);
    return GW_OK;
}

/* `words` ends with NULL, and stands for all cases if it is empty. */
static bool is_named(const backend_case *which, char **words) {
    bool named = !*words;
    for (; *words; words++)
        named |= strncmp(which->name, *words, strlen(*words)) == 0;
    return named;
}

int main(int argc, char **argv) {
    bool large = argc > 2 && strcmp(argv[2], "--large") == 0;
    gw_error error = {GW_INVALID, "usage: backend_check DEVICE [--large] [WORD...]"};
    gw_device_choice choice;
    setvbuf(stdout, NULL, _IOLBF, 0);
    bool understood = argc > 1 && gw_device_choice_parse(argv[1], &choice, &error) == GW_OK;
    if (understood && gw_device_survey_machine(choice, &(gw_device_survey){0}, &error) != GW_OK) {
        printf("skipped: %s\n", error.message);
        return SKIPPED;
    }
    if (!understood || open_devices(choice, &error) != GW_OK) {
        puts(error.message);
        return 1;
    }
    unsigned counts[2] = {0};
    for (size_t i = 0; i < backend_case_count; i++)
        for (gw_precision precision = GW_FP32; precision <= GW_BF16; precision++)
            if ((large || !backend_cases[i].large) && is_named(&backend_cases[i], argv + 2 + large))
                counts[passes(&backend_cases[i], precision)]++;
    printf("%u passed, %u failed on %s\n", counts[true], counts[false], subject->kind);
    bool is_unfused = strstr(subject->kind, "/unfused"); /* then those kernels have not passed */
    gw_device_destroy(subject);
    gw_device_destroy(cpu);
    gw_device_destroy(reference);
    return counts[false] > 0 || counts[true] == 0 || is_unfused;
}
