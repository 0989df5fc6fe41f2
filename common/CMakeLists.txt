gradwire_part(base
    SOURCES cgroup.c error.c exact_math.c file_lock.c file_set.c files.c histogram.c host_port.c
            log.c memory.c privacy.c quantity.c random.c reader.c task.c text.c thread.c
            thread_load.c trace.c
    USES Threads::Threads m)
gradwire_part(simd SOURCES isa.c USES gw_base)
gradwire_part(codec SOURCES codec.c staging.c KERNELS kernels.c USES gw_simd)

if(GRADWIRE_BACKENDS_ONLY)
    return()
endif()

gradwire_part(wire
    SOURCES kept_lines.c link_meter.c padding.c protocol.c sha256.c values.c
    KERNELS digest.c
    USES gw_simd gw_proto
    HIDES OpenSSL::Crypto PkgConfig::xxhash)
gradwire_part(manifest SOURCES layout.c manifest.c planner.c USES gw_codec gw_wire)
gradwire_part(rpc
    SOURCES address.c call.c call_limiter.c congestion.c conventions.c credentials.c diagnosis.c
            dialer.c keyring.c listener.c lookup.c loop.c message.c reflection.c region.c
            send_queue.c sharing.c socket_owner.c standard.c stream.c stream_client.c
            stream_server.c takeover.c tcp.c unpack.c user_check.c users.c writer.c
    USES gw_base PkgConfig::protobuf_c ${CMAKE_DL_LIBS}
    HIDES gw_standard_proto OpenSSL::SSL PkgConfig::grpc)
gradwire_part(sum
    SOURCES adder.c chunk_sum.c collector.c packing.c shard.c
    KERNELS packing_kernels.c
    USES gw_manifest gw_rpc)
gradwire_part(metrics SOURCES http.c page.c USES gw_rpc HIDES PkgConfig::microhttpd)
gradwire_part(session SOURCES endpoint.c environment.c session.c USES gw_rpc gw_wire HIDES gw_codec)
gradwire_part(trust
    SOURCES authority.c token.c
    USES gw_rpc gw_wire
    HIDES OpenSSL::SSL PkgConfig::jansson)
gradwire_part(daemon
    SOURCES daemon.c
    USES gw_metrics gw_session ${CMAKE_DL_LIBS}
    HIDES PkgConfig::jansson)
# It replaces a function of the C library, so a linker would not take it from an archive.
target_sources(gw_daemon INTERFACE daemon/descriptors.c)
gradwire_part(artifact
    SOURCES artifact.c cache.c content.c context.c coordinator_call.c deadlines.c downloader.c hub.c
            lifecycle.c listing.c local_copy.c picker.c piece_cache.c piece_server.c relay_source.c
            staging.c storage.c tracker_client.c transfer.c uploader.c
    USES gw_session)
# Workers need only the first of these two, which knows nothing of credentials.
gradwire_part(s3_connection DIRECTORY s3
    SOURCES answer.c connection.c http.c
    USES gw_base
    HIDES CURL::libcurl OpenSSL::Crypto)
gradwire_part(s3
    SOURCES bucket.c check.c copy.c credential_process.c credential_services.c credential_sources.c
            credentials.c file_transfer.c listing.c listing_page.c location.c objects.c profile.c
            signer.c uploads.c xml.c
    USES gw_s3_connection
    HIDES CURL::libcurl OpenSSL::Crypto PkgConfig::expat PkgConfig::jansson PkgConfig::xxhash)
gradwire_part(settings
    SOURCES job_file.c keys.c setting_list.c settings.c
    USES gw_wire
    HIDES gw_manifest PkgConfig::yaml)
gradwire_part(formats SOURCES npy.c safetensors.c USES gw_base HIDES PkgConfig::jansson)
gradwire_part(records DIRECTORY formats
    SOURCES checkpoint.c tensorboard.c
    USES gw_wire PkgConfig::jansson)
gradwire_part(identity
    SOURCES change.c description.c identity.c
    USES gw_records gw_settings
    HIDES gw_codec)
