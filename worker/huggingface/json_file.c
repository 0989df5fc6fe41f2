#include "worker/huggingface/json_file.h"

#include <string.h>

#include "common/base/files.h"
#include "common/base/numbers.h"
#include "common/base/text.h"

gw_status gw_json_parse(gw_piece text, size_t limit_bytes, json_t **object, gw_error *error) {
    *object = NULL;
    if (text.size == 0 || text.size > limit_bytes)
        return gw_fail(error, GW_INVALID, "it is empty, or over %s",
                       gw_bytes_text((double)limit_bytes).text);
    size_t mark = text.size >= 3 && memcmp(text.bytes, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    json_error_t fault;
    *object = json_loadb((const char *)text.bytes + mark, text.size - mark, JSON_REJECT_DUPLICATES,
                         &fault);
    if (!json_is_object(*object))
        return gw_fail(error, GW_INVALID, "line %d: this is not a JSON object: %s",
                       GW_MAX(fault.line, 1), *object ? "it is an array" : fault.text);
    return GW_OK;
}

gw_status gw_json_read(const char *path, size_t limit_bytes, json_t **object, gw_error *error) {
    *object = NULL;
    gw_mapped_file file;
    GW_TRY(gw_file_map(&file, path, error));
    gw_status status = gw_json_parse((gw_piece){file.bytes, file.size}, limit_bytes, object, error);
    gw_file_unmap(&file);
    return status == GW_OK ? GW_OK : gw_fail_within(error, "%s", path);
}

json_t *gw_json_given(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}
