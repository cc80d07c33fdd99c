# shellcheck shell=bash
# What the gateway's scenarios and benchmarks share: the kernel's NFS client as a user of the gateway.
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

# make_tree: on the host. A source tree, files around each inline and chunk size, and long links.
make_tree() {
    local size
    mkdir tree
    cp -r "$LAB_DIR/../crates/pinwise-rpc" tree/source
    for size in 0 1 3 3700 3781 3885 4095 4097 131073 262143 1048577; do
        head -c "$size" /dev/urandom >"tree/$size"
    done
    for size in 1 1023 3901 4001; do ln -s "$(printf "%0${size}d" 0)" "tree/link-$size"; done
    mkdir tree/wide
    touch tree/wide/"$(printf '%0200d' 0)"-{1..30}
    tar -cf tree.tar -C tree .
}

# mount_rdma SERVER:PATH PORT VERSION [OPTION,...]: in a guest, at /mnt.
mount_rdma() {
    local wanted=vers=$3,proto=rdma,port=$2${4:+,$4}
    [ "$3" != 3 ] || wanted+=,nolock,mounthost=$LAB_ADDRESS,mountproto=tcp
    mount.nfs "$1" /mnt -o "$wanted"
}

# verify_io NAME SIZE [FIO_OPTION...]: writes in blocks of many sizes, and reads them back from the server.
verify_io() {
    fio --name="$1" --size="$2" --directory=/mnt --rw=randwrite --bsrange=512-512k --bs_unaligned \
        --ioengine=libaio --iodepth=8 --direct=1 --verify=crc32c --verify_fatal=1 \
        --verify_state_save=0 --fallocate=none --minimal "${@:3}" >/dev/null
}

# copy_tree NAME EXPORTED: unpacks the tree through the mount, and compares what the server has in the
# folder EXPORTED, then what the client reads back.
copy_tree() {
    mkdir "/mnt/$1"
    tar -xf /tmp/tree.tar --no-same-owner --touch -C "/mnt/$1"
    diff -r --no-dereference /tmp/tree "$2/$1"
    echo 3 >/proc/sys/vm/drop_caches
    diff -r --no-dereference /tmp/tree "/mnt/$1"
}

# fetch_tree: in a guest, whose own memory is much faster than the shared folder.
fetch_tree() {
    mkdir /tmp/tree
    cp tree.tar /tmp
    tar -xf /tmp/tree.tar -C /tmp/tree
}

# operations NAME: how many of them the mount has sent.
operations() { awk -v name="$1:" '$1 == name { print $2 }' /proc/self/mountstats; }

has_sent_more() { [ "$(operations "$1")" -gt "$2" ]; }

# open_delegated: opens /mnt/delegated anew as `file`. The server decides at each open, and may decline.
open_delegated() {
    exec {file}<&- {file}</mnt/delegated
    grep -qs 'type: deleg.*delegated' /proc/fs/nfsd/clients/*/states
}

# recall_delegation: the server, on the mount's backchannel, takes back a file that the client has open.
recall_delegation() {
    local file before
    echo old >/export/delegated
    exec {file}</dev/null
    wait_until open_delegated
    before=$(operations DELEGRETURN)
    echo new >/export/delegated
    # The client counts the return once it has the answer.
    wait_until has_sent_more DELEGRETURN "$before"
    grep -q 'callback state: UP' /proc/fs/nfsd/clients/*/info || fail "the backchannel is down"
    exec {file}<&-
}

# resent: how many times the mount has sent a call again.
resent() { awk '$1 ~ /^[A-Z_]+:$/ && NF > 8 { sum += $3 - $2 } END { print sum }' /proc/self/mountstats; }

# load: writes and verifies until the file load.over appears.
load() {
    until [ -e load.over ]; do verify_io load 4m; done
}

# is_calling: the mount has sent calls that are not answered.
is_calling() { awk '$1 == "xprt:" && $8 > $9 { found = 1 } END { exit !found }' /proc/self/mountstats; }
