# shellcheck shell=bash
# Hosts in network namespaces, on links shaped to 200 Mbit/s, for the scenarios of `fabric test`.
# Set `hosts` to their number, and call build_fabric.
declare hosts
namespaces=()

address() { echo "198.19.$1.2"; }
on() { nsenter "--net=/proc/${namespaces[$1]}/ns/net" "${@:2}"; }
has_left() { [ "$(readlink "/proc/$1/ns/net")" != "$(readlink /proc/self/ns/net)" ]; }
shaping() { echo "qdisc replace dev $1 root tbf rate $2mbit burst 96k latency 50ms"; }

# This namespace is the switch. It routes, so that one nft chain sees every packet.
build_fabric() {
    local host
    sysctl -qw net.ipv4.ip_forward=1
    nft 'add table ip switch; add chain ip switch faults { type filter hook forward priority 0; }'
    for ((host = 0; host < hosts; host++)); do
        unshare --net sleep infinity &
        namespaces[host]=$!
    done
    for ((host = 0; host < hosts; host++)); do
        wait_until has_left "${namespaces[host]}"
        ip -batch - <<END
link add name port$host type veth peer name eth0 netns ${namespaces[host]}
address add 198.19.$host.1/24 dev port$host
link set port$host up
END
        on "$host" ip -batch - <<END
link set lo up
address add $(address "$host")/24 dev eth0
link set eth0 up
route add default via 198.19.$host.1
END
        shaping eth0 200 | on "$host" tc -batch -
        shaping "port$host" 200 | tc -batch -
    done
}

rule() { nft add rule ip switch faults "$@"; }
