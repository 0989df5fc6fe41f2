/* Functions built from IEEE arithmetic alone. Two libms may round differently; these give every
 * machine the same bits, to within about 1e-15 of the true value. */
#pragma once

#include <stdint.h>

double gw_exact_log(double x);           /* x > 0 */
double gw_exact_cos_pi(double fraction); /* cos(pi * fraction), for a fraction in [0, 1] */
double gw_exact_power(double base, uint64_t exponent);
