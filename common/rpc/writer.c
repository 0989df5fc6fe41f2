#include "common/rpc/writer.h"

#include <string.h>

static void write_now(void *context) {
    const gw_writer writer = *(gw_writer *)context;
    if (writer.copy.to) {
        memcpy(writer.copy.to, GRPC_SLICE_START_PTR(writer.copy.from),
               GRPC_SLICE_LENGTH(writer.copy.from));
        grpc_slice_unref(writer.copy.from);
    }
    grpc_op write = {.op = GRPC_OP_SEND_MESSAGE, .data.send_message = {writer.buffer}};
    GW_NOTE_HANDOVER(release, context);
    GW_ASSERT(grpc_call_start_batch(writer.call, &write, 1, writer.completion, NULL) ==
              GRPC_CALL_OK);
}

void gw_writer_start(gw_writer *writer, gw_loop *helper) {
    writer->task = (gw_task){.run = write_now, .context = writer};
    if (helper)
        gw_loop_post(helper, &writer->task);
    else
        write_now(writer);
}

void gw_writer_finish(gw_writer *writer) {
    GW_NOTE_HANDOVER(acquire, writer);
}
