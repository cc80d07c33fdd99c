/* A peer for bench/compare: null calls to a libtirpc server over loopback TCP, or over an abstract
 * Unix socket.
 *
 *     tirpc serve PORT|@NAME
 *     tirpc call PORT|@NAME DEPTH SECONDS      prints calls a second
 *
 * libtirpc's own client has one call in flight, so this one writes the records itself. It sends all the
 * calls that it may in one system call, so that the server alone sets the pace.
 */
#include <arpa/inet.h>
#include <err.h>
#include <netinet/tcp.h>
#include <rpc/rpc.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum { PROGRAM = 0x20707769, MOST_DEPTH = 1024, CALL_WORDS = 11, REPLY_WORDS = 7 };

struct address {
    union {
        struct sockaddr any;
        struct sockaddr_in ip;
        struct sockaddr_un local;
    };
    socklen_t len;
};

static void dispatch(struct svc_req *request, SVCXPRT *transport)
{
    if (request->rq_proc == NULLPROC)
        svc_sendreply(transport, (xdrproc_t)(void (*)(void))xdr_void, NULL);
    else
        svcerr_noproc(transport);
}

static void serve(int fd, const struct address *address)
{
    if (bind(fd, &address->any, address->len) || listen(fd, 8))
        err(1, "cannot listen");
    SVCXPRT *transport = svc_vc_create(fd, 0, 0);
    if (!transport || !svc_reg(transport, PROGRAM, 1, dispatch, NULL))
        errx(1, "cannot register the program");
    puts("listening");
    fflush(stdout);
    svc_run();
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void call(int fd, const struct address *address, uint32_t depth, double seconds)
{
    static uint32_t calls[MOST_DEPTH][CALL_WORDS], replies[MOST_DEPTH][REPLY_WORDS];
    if (depth < 1 || depth > MOST_DEPTH)
        errx(2, "the depth is from 1 to %d", MOST_DEPTH);
    if (connect(fd, &address->any, address->len))
        err(1, "cannot connect");

    uint32_t sent = 0, answered = 0;
    size_t have = 0;
    const double start = now();
    while (now() - start < seconds) {
        size_t count = 0;
        for (; sent - answered < depth; count++) {
            const uint32_t words[CALL_WORDS] = {0x80000028, sent++, CALL, 2, PROGRAM, 1};
            for (size_t word = 0; word < CALL_WORDS; word++)
                calls[count][word] = htonl(words[word]);
        }
        const size_t len = count * sizeof *calls;
        if (len && write(fd, calls, len) != (ssize_t)len)
            err(1, "cannot send");

        const ssize_t got = read(fd, (char *)replies + have, sizeof replies - have);
        if (got <= 0)
            errx(1, "the server is gone");
        have += (size_t)got;
        const size_t whole = have / sizeof *replies;
        for (size_t index = 0; index < whole; index++)
            if (ntohl(replies[index][1]) != answered++ || replies[index][6] != 0)
                errx(1, "a reply is wrong");
        have %= sizeof *replies;
        memmove(replies, replies + whole, have);
    }
    printf("%.0f\n", answered / (now() - start));
}

int main(int count, char **words)
{
    const int serving = count == 3 && !strcmp(words[1], "serve");
    if (!serving && (count != 5 || strcmp(words[1], "call")))
        errx(2, "usage: serve PORT|@NAME, or call PORT|@NAME DEPTH SECONDS");
    const int is_local = words[2][0] == '@';
    struct address address = {0};
    if (is_local) {
        address.local.sun_family = AF_UNIX;
        strncpy(address.local.sun_path + 1, words[2] + 1, sizeof address.local.sun_path - 2);
        address.len = sizeof address.local;
    } else {
        address.ip.sin_family = AF_INET;
        address.ip.sin_port = htons((uint16_t)atoi(words[2]));
        address.ip.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        address.len = sizeof address.ip;
    }
    const int fd = socket(address.any.sa_family, SOCK_STREAM, 0), on = 1;
    if (fd < 0 || (!is_local && setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on)))
        err(1, "cannot make a socket");
    if (serving)
        serve(fd, &address);
    else
        call(fd, &address, (uint32_t)atoi(words[3]), atof(words[4]));
    return 0;
}
