#include "common/metrics/page.h"

#include <math.h>
#include <string.h>

#include "common/base/text.h"

static void begin(gw_page *page, const char *name, const char *help, const char *type) {
    page->family = name;
    fprintf(page->out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

void gw_page_family(gw_page *page, const char *name, const char *help) {
    const char *last_word = strrchr(name, '_');
    begin(page, name, help, last_word && strcmp(last_word, "_total") == 0 ? "counter" : "gauge");
}

static gw_short_text number_text(double value) {
    gw_short_text out;
    if (isfinite(value))
        gw_format(out.text, sizeof out.text, "%.15g", value);
    else
        gw_format(out.text, sizeof out.text, isnan(value) ? "NaN" : value > 0 ? "+Inf" : "-Inf");
    return out;
}

static void put_label(FILE *out, const char *name, const char *value) {
    char printable[256];
    gw_format(printable, sizeof printable, "%s", value);
    fprintf(out, "%s=\"", name);
    for (const char *at = printable; *at; fputc(*at++, out))
        if (*at == '"' || *at == '\\')
            fputc('\\', out);
    fputc('"', out);
}

static void put_sample(gw_page *page, const char *suffix, const char *const *labels, double value) {
    fprintf(page->out, "%s%s", page->family, suffix);
    for (size_t i = 0; labels && labels[i]; i += 2) {
        fputc(i ? ',' : '{', page->out);
        put_label(page->out, labels[i], labels[i + 1]);
    }
    fprintf(page->out, "%s %s\n", labels ? "}" : "", number_text(value).text);
}

void gw_page_sample(gw_page *page, const char *const *labels, double value) {
    put_sample(page, "", labels, value);
}

void gw_page_value(gw_page *page, const char *name, const char *help, double value) {
    gw_page_family(page, name, help);
    gw_page_sample(page, NULL, value);
}

/* The count is the sum of the buckets as they were read, so the two agree while it is added to. */
void gw_page_histogram(gw_page *page, const char *name, const char *help,
                       const gw_histogram *histogram) {
    begin(page, name, help, "histogram");
    double count = 0;
    for (size_t bucket = 0; bucket <= GW_HISTOGRAM_BOUNDS; bucket++) {
        gw_short_text bound =
            number_text(bucket < GW_HISTOGRAM_BOUNDS ? gw_histogram_bounds_s[bucket] : INFINITY);
        count += histogram->counts[bucket];
        put_sample(page, "_bucket", GW_LABELS("le", bound.text), count);
    }
    put_sample(page, "_sum", NULL, histogram->sum_s);
    put_sample(page, "_count", NULL, count);
}
