/* Models on the Hugging Face hub. */
#pragma once

#include "common/settings/settings.h"

/* If model.from was written as OWNER/NAME, and there is no directory OWNER, downloads that model
 * and sets model.from to where it lies. */
gw_status gw_hub_resolve(gw_settings *settings, gw_error *error);
