# shellcheck shell=bash
# Runs the benchmark that sources it as a scenario of the lab, with the release build, and outside CI.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
if [ -z "${LAB_SCRATCH:-}" ]; then
    mkdir -p "$root/target/lab"
    work=$(mktemp -d "$root/target/lab/bench.XXXXXX")
    env -C "$work" LAB_SCRATCH="$work" LAB_BIN="$root/target/release" \
        unshare --pid --kill-child --mount-proc "$root/lab/vm" net -- bash "$(readlink -f "$0")" </dev/null ||
        { echo "its files are in $work" >&2 && exit 1; }
    rm -rf "$work"
    exit
fi
# shellcheck source=../lab/lib.sh
source "$root/lab/lib.sh"
# shellcheck source=../lab/block.sh
source "$root/lab/block.sh"

export SERVER=198.18.0.2 CLIENT=198.18.0.3

# on_client FUNCTION ARGUMENT...: from the server's guest, has the client's guest run a function.
on_client() {
    echo "$*" >order.new
    mv order.new order
    wait_until test ! -e order
}

take_orders() {
    local words
    modprobe rnbd-client
    while wait_for_file order && read -ra words <order && [ "${words[0]}" != end ]; do
        "${words[@]}"
        rm order
    done
    rm order
}

# two_guests FUNCTION VM_OPTION...: runs a function in the server's guest, beside one that takes its orders.
two_guests() {
    start client guest --host 3 "${@:2}" -- take_orders
    guest --host 2 "${@:2}" -- "$1"
    finish client
}
