/* The learning rate, with the same bits on every machine. */
#pragma once

#include "common/settings/settings.h"

/* Steps count from 1. The rate rises to `lr` at the warmup's last step, and falls from the next. */
double gw_learning_rate(const gw_settings *settings, uint64_t step);
