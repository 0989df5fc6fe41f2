#include "common/base/exact_math.h"

#include <math.h>

double gw_exact_log(double x) {
    int exponent;
    double mantissa = frexp(x, &exponent);
    if (mantissa < M_SQRT1_2) {
        mantissa *= 2;
        exponent--;
    }
    /* log m = 2 atanh z, with |z| below 0.18 */
    double z = (mantissa - 1) / (mantissa + 1), series = 0;
    for (int power = 21; power >= 1; power -= 2)
        series = series * (z * z) + 1.0 / power;
    return 2 * z * series + exponent * M_LN2;
}

double gw_exact_cos_pi(double fraction) {
    /* The sine's series about the middle, where the angle is at most pi / 2. */
    double angle = M_PI * (0.5 - fraction), series = 1;
    for (int power = 23; power >= 3; power -= 2)
        series = 1 - series * (angle * angle) / (power * (power - 1));
    return angle * series;
}

double gw_exact_power(double base, uint64_t exponent) {
    double result = 1;
    for (; exponent; exponent >>= 1) {
        if (exponent & 1)
            result *= base;
        base *= base;
    }
    return result;
}
