/* The weights in a Hugging Face directory: model.safetensors, or the shards that an index names. */
#pragma once

#include "common/base/file_set.h"
#include "common/formats/safetensors.h"

typedef struct gw_filed_tensor {
    const char *bare_name;
    const char *file; /* within the directory */
    const gw_stored_tensor *stored;
} gw_filed_tensor;

typedef struct gw_weight_files {
    gw_path path;             /* of the one file, or of the index */
    gw_filed_tensor *tensors; /* of all shards, sorted by bare name */
    size_t tensor_count;
    struct gw_weight_shard *shards;
    size_t shard_count;
} gw_weight_files;

/* Looks in the directory of `files`, which must outlive the result, and adds to them what it reads.
 * Close the result even after a failure. */
gw_status gw_weight_files_open(gw_weight_files *weights, gw_file_set *files, gw_error *error);
void gw_weight_files_close(gw_weight_files *weights);

/* Without what wrappers (DDP, torch.compile, the head's model) put in front. */
const char *gw_bare_tensor_name(const char *name);

/* NULL if there is none. */
const gw_filed_tensor *gw_weight_files_find(const gw_weight_files *weights, const char *bare_name);
