/* The inside of an artifact, for the files that drive it: artifact.c (life and status), disk.c
 * (work on the lanes), links.c (pulling), supply.c (serving), upload.c, membership.c (the
 * coordinator's plans) and deadlines.c. Each event changes the state, and then calls
 * gw_artifact_advance. */
#pragma once

#include "common/artifact/artifact.h"
#include "common/artifact/picker.h"
#include "common/artifact/recent.h"
#include "common/base/clock.h"
#include "common/rpc/listener.h"

enum {
    GW_HUB_LANE_LIMIT = 8,
    GW_ARTIFACT_TICK_MS = 100,
    GW_REDIAL_MS = 200
};

typedef struct gw_supply gw_supply;

struct gw_hub {
    gw_loop *loop;
    gw_node_options node;
    gw_listener *listener;
    gw_address_text address;
    gw_artifact *artifacts;
    gw_supply *strangers; /* that have not yet said what they want */
    uint32_t supply_count;
    uint64_t progress, requests;

    gw_lane *lanes[GW_HUB_LANE_LIMIT], *reader; /* serving must not wait for a slow write */
    gw_task first_tasks[GW_HUB_LANE_LIMIT];
    uint32_t lane_count, next_lane;
    size_t parcel_bytes, overdue_bytes;
    int64_t returned_ms; /* when a parcel last came back */
    gw_task_queue waiting_for_parcels;
};

/* Work for a lane. Both functions always run, `finish` on the loop. */
typedef struct gw_chore {
    gw_status (*work)(struct gw_chore *chore, gw_error *error);
    void (*finish)(struct gw_chore *chore);
    gw_artifact *artifact;
    gw_error outcome;
    gw_task task;
} gw_chore;

/* Hashes a run of pieces that were here already. */
typedef struct gw_survey {
    gw_chore chore;
    uint32_t first, count;
    uint64_t matches; /* a bit for each */
    bool is_finished;
} gw_survey;

typedef enum gw_link_kind {
    GW_LINK_UNUSED,
    GW_LINK_PEER,
    GW_LINK_SOURCE,
    GW_LINK_COORDINATOR,
    GW_LINK_UPLOADER /* it called us */
} gw_link_kind;

/* Where a receiver pulls from. The picker's link of the same index is open once it has listed. */
typedef struct gw_link {
    gw_artifact *artifact;
    gw_link_kind kind;
    char address[GW_ADDRESS_BYTES];
    gw_stream *stream;
    uint64_t call; /* tells this stream from the link's earlier ones */
    uint32_t strikes, failures;
    int64_t redial_ms;
    gw_error why; /* it last failed */
} gw_link;

/* A call to the coordinator that is made again when it breaks. */
typedef struct gw_line {
    gw_stream *stream;
    bool has_answered, ever_answered;
    int64_t lost_ms, redial_ms;
    gw_error why;
} gw_line;

struct gw_artifact {
    gw_hub *hub;
    gw_artifact *next;
    gw_artifact_spec spec;
    gw_artifact_phase phase, told_phase;
    gw_error fault;
    gw_task advance;
    gw_timer tick;
    bool is_closing, has_closed;
    unsigned chores, supply_count; /* it is freed once these have ended */

    /* The manifest. Digests come in order, while their source is still hashing. */
    gw_listing listing;
    bool is_listed;
    gw_sha256 *digests;
    uint32_t digest_count;
    gw_sha256_text id, wanted_id;

    gw_storage storage;
    int pin;
    gw_chore big_chore; /* opening the storage, or publishing it */
    bool is_in_big_chore, has_tried_opening, is_open, is_contended;
    uint64_t copy_id;
    gw_survey surveys[GW_HUB_LANE_LIMIT];
    uint32_t surveys_begun, surveys_retired, surveyed; /* the last counts pieces */
    uint64_t *held;
    uint32_t held_count;
    uint64_t bytes_held, bytes_fetched, bytes_sent, bytes_unwritten;

    gw_picker picker;
    gw_link links[GW_LINK_LIMIT];
    uint64_t last_call;
    gw_error last_loss; /* of a link that is gone */
    gw_supply *supplies;
    gw_recent recent;

    gw_line upload, membership;
    bool is_uploaded;
    Gw__TransferPlan *plan; /* the latest */
    unsigned told_standing;

    /* Stands still while the process does. */
    int64_t now_ms, ticked_ms;
    int64_t listed_ms, moved_ms, lingering_ms;
};

static inline bool gw_artifact_is_over(const gw_artifact *artifact) {
    return artifact->is_closing || artifact->phase == GW_ARTIFACT_FAILED;
}

/* Soon, and once for any number of events. */
void gw_artifact_advance(gw_artifact *artifact);
void gw_artifact_fail(gw_artifact *artifact, const gw_error *why);
void gw_artifact_moved(gw_artifact *artifact);
void gw_artifact_hold(gw_artifact *artifact, uint32_t piece);
void gw_artifact_lose(gw_artifact *artifact, uint32_t piece, const gw_error *why);
gw_status gw_artifact_listed(gw_artifact *artifact, gw_error *error);

/* Dials if it is time to. Returns whether `line->stream` is new. */
bool gw_line_dial(gw_artifact *artifact, gw_line *line, const char *method);
void gw_line_broke(gw_artifact *artifact, gw_line *line, const gw_error *why);

/* `lane` may be NULL, for any but the reader. */
void gw_chore_start(gw_artifact *artifact, gw_chore *chore, gw_lane *lane);
gw_status gw_disk_advance(gw_artifact *artifact, gw_error *error);

void gw_links_advance(gw_artifact *artifact);
void gw_links_follow(gw_artifact *artifact, const Gw__TransferPlan *plan);
void gw_links_close(gw_artifact *artifact,
                    const gw_error *why); /* NULL tells uploaders of success */
void gw_links_blame(const gw_artifact *artifact, char *out, size_t size);

/* Serves the coordinator on a call of our own, whose end goes to gw_upload_ended. */
gw_status gw_supply_upload(gw_artifact *artifact, gw_stream *stream, gw_error *error);
void gw_supplies_advance(gw_artifact *artifact);
void gw_supplies_offer(gw_artifact *artifact, uint32_t first, uint32_t count);
void gw_supplies_close(gw_supply **list, const gw_error *why);
void gw_supply_called(void *hub, gw_stream *stream);

void gw_upload_advance(gw_artifact *artifact);
void gw_upload_ended(gw_artifact *artifact, const gw_error *why);

void gw_membership_advance(gw_artifact *artifact);
void gw_membership_leave(gw_artifact *artifact, const gw_error *why);
bool gw_membership_is_needed(const gw_artifact *artifact);
bool gw_membership_is_orphaned(const gw_artifact *artifact);

gw_status gw_deadlines_check(gw_artifact *artifact, gw_error *error);
