/* What a cluster's machines are like: homes on NFS, and limits in nested cgroups. */
#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/artifact/cache.h"
#include "common/artifact/staging.h"
#include "common/base/cgroup.h"
#include "common/base/file_lock.h"
#include "common/base/text.h"
#include "tests/support/check.h"

#define OLD_ID "1111111111111111111111111111111111111111111111111111111111111111"
#define NEW_ID "2222222222222222222222222222222222222222222222222222222222222222"

static char top[64];
static unsigned exclusive_waits; /* for locks that the other clients see */

/* As if every descriptor were on another client of one NFS server; see flock(2). */
int flock(int descriptor,
          int operation) { // NOLINT(readability-inconsistent-declaration-parameter-name)
    struct stat facts;
    if (fstat(descriptor, &facts) == 0 && S_ISDIR(facts.st_mode))
        return 0;
    if ((operation & LOCK_EX) && (fcntl(descriptor, F_GETFL) & O_ACCMODE) == O_RDONLY) {
        errno = EBADF;
        return -1;
    }
    exclusive_waits += operation == LOCK_EX;
    return (int)syscall(SYS_flock, descriptor, operation);
}

static gw_path at(const char *name) {
    gw_path path;
    assert_ok(gw_path_join(&path, top, name, &error));
    return path;
}

/* Each '@' in `text` stands for the test's directory. */
static void put(const char *name, const char *text) {
    gw_path path = at(name), parent;
    gw_path_parent(&parent, path.text);
    assert_ok(gw_directory_create(parent.text, &error));
    FILE *file;
    assert_ok(gw_file_create(&file, path.text, &error));
    for (; *text; text++)
        fprintf(file, "%.*s", *text == '@' ? (int)strlen(top) : 1, *text == '@' ? top : text);
    assert_int_equal(fclose(file), 0);
}

int set_up(void **state) {
    gw_format(top, sizeof top, "/tmp/gradwire-machine-XXXXXX");
    return mkdtemp(top) ? 0 : -1;
}

int tear_down(void **state) {
    gw_directory_remove(top);
    return 0;
}

TEST(a_directory_has_one_holder_among_all_clients) {
    int first, second;
    assert_ok(gw_directory_lock(top, &first, &error));
    assert_fails(gw_directory_lock(top, &second, &error), GW_INVALID, "in use by another");
    close(first);
    assert_ok(gw_directory_lock(top, &second, &error));
    close(second);
}

TEST(one_client_at_a_time_fills_a_place_in_a_cache_and_leaves_no_lock_behind) {
    gw_listing listing = {0};
    assert_ok(gw_listing_add(&listing, (gw_entry){.path = "data", .size = 10}, &error));
    assert_ok(gw_listing_finish(&listing, &error));
    gw_path target = at("place");
    gw_storage first = GW_STORAGE_INIT, second = GW_STORAGE_INIT;
    gw_staging_request request = {&listing, target.text, .repairs = true};
    assert_ok(gw_staging_open(&first, &request, &error));
    for (int attempt = 0; attempt < 2; attempt++) {
        assert_fails(gw_staging_open(&second, &request, &error), GW_INVALID, "is receiving");
        assert_true(request.is_busy);
        gw_storage_close(&second);
    }
    assert_ok(gw_staging_publish(&first, &error));
    assert_ok(gw_staging_open(&second, &request, &error));
    gw_directory_remove(target.text);
    assert_int_equal(rmdir(top), 0);
    gw_storage_close(&first);
    gw_storage_close(&second);
    gw_listing_free(&listing);
}

TEST(a_cache_from_before_it_had_a_lock_file_is_used_and_evicted_from_under_a_lock) {
    put("v1/" OLD_ID "/data", "0123456789");
    put("v1/" OLD_ID ".use", "10\n");
    gw_cache cache = {at("."), .limit_bytes = 15};
    int old_pin, new_pin;
    exclusive_waits = 0;
    assert_ok(gw_cache_admit(&cache, OLD_ID, 10, &old_pin, &error));
    assert_int_equal(exclusive_waits, 1);
    assert_fails(gw_cache_admit(&cache, NEW_ID, 10, &new_pin, &error), GW_EXHAUSTED, "other jobs");
    assert_true(gw_path_exists(at("v1/" OLD_ID "/data").text));
    close(old_pin);
    assert_ok(gw_cache_admit(&cache, NEW_ID, 10, &new_pin, &error));
    assert_false(gw_path_exists(at("v1/" OLD_ID).text));
    close(new_pin);
}

static void expect_limits(uint64_t memory_bytes, uint64_t cores) {
    gw_cgroup_limits limits = gw_cgroup_read_limits(top);
    assert_int_equal(limits.memory_bytes, memory_bytes);
    assert_int_equal(limits.cores, cores);
}

TEST(the_tightest_limit_of_a_systemd_unit_and_its_slices_counts) {
    put("mountinfo", "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
                     "35 24 0:30 / @/fs rw,nosuid shared:9 - cgroup2 cgroup2 rw,nsdelegate\n");
    put("cgroup", "0::/system.slice/a\\x2db.slice/worker:1.service\n");
    expect_limits(UINT64_MAX, UINT64_MAX);
    put("fs/system.slice/memory.max", "8000\n");
    put("fs/system.slice/cpu.max", "max 100000\n");
    put("fs/system.slice/a\\x2db.slice/memory.max", "max\n");
    put("fs/system.slice/a\\x2db.slice/cpu.max", "600000 100000\n");
    put("fs/system.slice/a\\x2db.slice/worker:1.service/memory.max", "9000\n");
    put("fs/system.slice/a\\x2db.slice/worker:1.service/cpu.max", "350000 100000\n");
    put("fs/user.slice/memory.max", "1\n");
    expect_limits(8000, 3);
    put("fs/system.slice/a\\x2db.slice/memory.high", "7000\n");
    expect_limits(7000, 3);
}

TEST(a_slurm_job_in_version_1_has_a_path_for_each_controller) {
    put("mountinfo", "36 25 0:31 / @/unified rw - cgroup2 cgroup2 rw\n"
                     "37 25 0:32 / @/cpuset rw - cgroup cgroup rw,cpuset\n"
                     "38 25 0:33 / @/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
                     "39 25 0:34 / @/memory rw - cgroup cgroup rw,memory\n");
    put("cgroup", "5:cpuset:/other\n4:memory:/slurm/job_7/step_0\n3:cpu,cpuacct:/slurmd\n0::/\n");
    put("memory/memory.limit_in_bytes", "9223372036854771712\n");
    put("memory/slurm/job_7/memory.limit_in_bytes", "4096\n");
    put("memory/slurm/job_7/step_0/memory.limit_in_bytes", "9223372036854771712\n");
    put("cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
    put("cpu,cpuacct/cpu.cfs_period_us", "100000\n");
    put("cpu,cpuacct/slurmd/cpu.cfs_quota_us", "100000\n");
    put("cpu,cpuacct/slurmd/cpu.cfs_period_us", "50000\n");
    expect_limits(4096, 2);
}

TEST(a_container_sees_its_own_cgroup_at_the_mount_point) {
    put("mountinfo", "40 30 0:34 /pods/a\\134x2db @/in\\040here ro - cgroup cgroup rw,memory\n"
                     "41 30 0:34 /pods/a @/neighbour ro - cgroup cgroup rw,memory\n"
                     "malformed - line\n");
    put("cgroup", "malformed\n4:memory:/pods/a\\x2db\n");
    put("in here/memory.limit_in_bytes", "5000\n");
    put("neighbour/memory.limit_in_bytes", "1\n");
    expect_limits(5000, UINT64_MAX);
}

TEST(a_machine_without_proc_has_no_limits) {
    expect_limits(UINT64_MAX, UINT64_MAX);
}
