/* The limit of `shm` for pages: a ring of 256 KiB between two cores, with one copy on each and no header.
 *
 *     ring PAGES BYTES SECONDS      prints GiB/s, the better of two ways to copy
 *
 * Pages are scattered, and never adjacent. BYTES is a power of two. It takes the last two cores that it may use.
 */
#define _GNU_SOURCE
#include <err.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { RING = 256 << 10, MOST_CHUNK = 32 << 10, HUGE_PAGE = 2 << 20 };

static _Alignas(4096) char ring[RING];
static struct {
    _Alignas(128) atomic_size_t written;
    _Alignas(128) atomic_size_t consumed;
    _Alignas(128) atomic_bool is_over;
} shared;
static char *source, *target;
static size_t pages, page_bytes, chunk;
static int uses_string;
static cpu_set_t allowed;

static void copy(char *to, const char *from, size_t len)
{
#ifdef __x86_64__
    if (uses_string) {
        __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(len) : : "memory");
        return;
    }
#endif
    memcpy(to, from, len);
}

/* Where a position of the stream is in the pages. The factor is prime, so a pass visits each once. */
static size_t place(size_t position)
{
    return position / page_bytes % pages * 1000003 % pages * 2 * page_bytes + position % page_bytes;
}

static void take_core(int skipped)
{
    for (int core = CPU_SETSIZE - 1; core >= 0; core--) {
        if (!CPU_ISSET(core, &allowed) || skipped--)
            continue;
        cpu_set_t only;
        CPU_ZERO(&only);
        CPU_SET(core, &only);
        if (sched_setaffinity(0, sizeof only, &only))
            err(1, "cannot take core %d", core);
        return;
    }
    errx(1, "each end needs a core of its own");
}

static void *consume(void *unused)
{
    take_core(1);
    size_t position = 0;
    for (int is_last = 0; !is_last;) {
        is_last = shared.is_over;
        for (const size_t end = shared.written; position < end; position += chunk) {
            copy(target + place(position), ring + position % RING, chunk);
            atomic_store_explicit(&shared.consumed, position + chunk, memory_order_release);
        }
    }
    return unused;
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static double measure(double seconds)
{
    shared.written = 0;
    shared.consumed = 0;
    shared.is_over = 0;
    pthread_t consumer;
    if (pthread_create(&consumer, NULL, consume, NULL))
        errx(1, "cannot start a thread");
    take_core(0);
    size_t position = 0, consumed = 0;
    const double start = now();
    do {
        for (const size_t end = position + pages * page_bytes; position < end; position += chunk) {
            while (position - consumed >= RING)
                consumed = shared.consumed;
            copy(ring + position % RING, source + place(position), chunk);
            atomic_store_explicit(&shared.written, position + chunk, memory_order_release);
        }
    } while (now() - start < seconds);
    shared.is_over = 1;
    pthread_join(consumer, NULL);
    return (double)position / (now() - start) / (1 << 30);
}

/* In huge pages, as numpy's arrays are. */
static char *allocate(size_t len, int fill)
{
    char *memory = aligned_alloc(HUGE_PAGE, (len / HUGE_PAGE + 1) * HUGE_PAGE);
    if (!memory)
        err(1, "cannot allocate the pages");
    madvise(memory, len, MADV_HUGEPAGE);
    return memset(memory, fill, len);
}

int main(int count, char **words)
{
    if (count == 4) {
        pages = strtoul(words[1], NULL, 10);
        page_bytes = strtoul(words[2], NULL, 10);
    }
    if (!pages || !page_bytes || page_bytes & (page_bytes - 1))
        errx(2, "usage: ring PAGES BYTES SECONDS, where BYTES is a power of two");
    if (sched_getaffinity(0, sizeof allowed, &allowed))
        err(1, "cannot list the cores");
    chunk = page_bytes < MOST_CHUNK ? page_bytes : MOST_CHUNK;
    source = allocate(2 * pages * page_bytes, 7);
    target = allocate(2 * pages * page_bytes, 0);
    double best = 0;
    for (uses_string = 0; uses_string < 2; uses_string++) {
        const double rate = measure(atof(words[3]));
        best = rate > best ? rate : best;
    }
    for (size_t page = 0; page < pages; page++)
        if (memcmp(source + 2 * page * page_bytes, target + 2 * page * page_bytes, page_bytes))
            errx(1, "page %zu is wrong", page);
    printf("%.2f\n", best);
    return 0;
}
