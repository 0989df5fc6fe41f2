/* The limits that cgroups put on this process. systemd and Slurm set them somewhere between the
 * process's own cgroup and the root, so the tightest one on that path counts. */
#pragma once

#include <stdint.h>

/* Each is UINT64_MAX if there is no limit. */
typedef struct gw_cgroup_limits {
    uint64_t memory_bytes;
    uint64_t cores; /* rounded down, and so perhaps 0 */
} gw_cgroup_limits;

/* `process` is the process's directory, as in "/proc/self". Knows versions 1 and 2. */
gw_cgroup_limits gw_cgroup_read_limits(const char *process);
