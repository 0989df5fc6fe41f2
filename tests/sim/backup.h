/* An old copy of the coordinator's state directory, which takes the place of the present one. */
#pragma once

#include <stdbool.h>

void sim_backup_begin(void);

/* Replaces the last copy, once every job is on disk. */
void sim_backup_take(void);

/* Between two coordinators. It does nothing if there is no copy, or if the copy would bring back a
 * job that has ended or would not know of a corrupt replica. */
void sim_backup_restore(void);
