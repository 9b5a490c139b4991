"""The requests that the stand-in knows, with the fields that Firecracker 1.17's API description gives them."""


class RefusedError(Exception):
    """Answered with status 400."""


# A field is a type, a set of values, a range or a nested object. A name that ends in ! is required.
BUCKET = {"size!": int, "refill_time!": int, "one_time_burst": int}
LIMITER = {"bandwidth": BUCKET, "ops": BUCKET}

REQUESTS = {
    "PUT /serial": {"serial_out_path": str, "rate_limiter": BUCKET},
    "PUT /machine-config": {"vcpu_count!": range(1, 33), "mem_size_mib!": int, "smt": bool, "track_dirty_pages": bool},
    "PUT /boot-source": {"kernel_image_path!": str, "initrd_path": str, "boot_args": str},
    "PUT /drives": {
        "drive_id!": str,
        "is_root_device!": bool,
        "path_on_host!": str,
        "is_read_only": bool,
        "cache_type": {"Unsafe", "Writeback"},
        "discard": bool,
        "io_engine": {"Sync", "Async"},
        "rate_limiter": LIMITER,
    },
    "PUT /network-interfaces": {
        "iface_id!": str,
        "host_dev_name!": str,
        "guest_mac": str,
        "rx_rate_limiter": LIMITER,
        "tx_rate_limiter": LIMITER,
    },
    "PUT /vsock": {"guest_cid!": range(3, 2**32), "uds_path!": str},
    "PUT /balloon": {
        "amount_mib!": int,
        "deflate_on_oom!": bool,
        "stats_polling_interval_s": int,
        "free_page_hinting": bool,
        "free_page_reporting": bool,
    },
    "PUT /actions": {"action_type!": {"InstanceStart"}},
    "PATCH /vm": {"state!": {"Paused", "Resumed"}},
    "PUT /snapshot/create": {
        "snapshot_path!": str,
        "mem_file_path!": str,
        "snapshot_type": {"Full", "Diff"},
        "sync_snapshot_files": bool,
    },
    "PUT /snapshot/load": {
        "snapshot_path!": str,
        "mem_backend!": {"backend_type!": {"File"}, "backend_path!": str},
        "resume_vm": bool,
        "track_dirty_pages": bool,
    },
}
LATER_FIELDS = {"discard", "sync_snapshot_files"}


def check(value, kind, name="the body"):
    if isinstance(kind, dict):
        check(value, dict, name)
        fields = {field.rstrip("!"): inner for field, inner in kind.items()}
        for field in value.keys() - fields.keys():
            raise RefusedError(f"unknown field `{field}`")
        for field in fields:
            if field in value:
                check(value[field], fields[field], field)
            elif field not in kind:
                raise RefusedError(f"missing field `{field}`")
    elif isinstance(kind, type):
        if type(value) is not kind:
            raise RefusedError(f"invalid type for {name}")
    elif type(value) not in (int, str) or value not in kind:
        raise RefusedError(f"invalid value for {name}")
