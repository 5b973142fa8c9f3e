// A thread pool that stays fast when other processes share its cores. OpenMP waits at each barrier
// for every thread, even one that is not running, which can make a step ten times as long. Here
// the caller waits only for the items that a thread has already taken.
#include "threads.h"

#include <immintrin.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

// A thread with nothing to do spins for SPIN_SECONDS, because the next product is usually that
// close. Then it offers its core to others, and after AWAKE_SECONDS a worker goes to sleep.
static const double SPIN_SECONDS = 1e-4, AWAKE_SECONDS = 1e-3;

static void (*current_work)(const void *, long);
static const void *current_context;
static atomic_long untaken, unfinished, wanted;
static long current_items, started = 1;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t posted = PTHREAD_COND_INITIALIZER;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void wait_briefly(double since) {
    if (now() - since < SPIN_SECONDS) _mm_pause();
    else sched_yield();
}

// The current work cannot change while an item is unfinished, so it is safe to read once some have
// been taken. Each take is half of a fair share of the rest, so that the threads end together.
static void take_items(void) {
    for (long left = untaken; left > 0; left = untaken) {
        long count = 1 + (left - 1) / (2 * wanted);
        if (!atomic_compare_exchange_weak(&untaken, &left, left - count)) continue;
        long first = current_items - left;
        for (long at = 0; at < count; at++) current_work(current_context, first + at);
        unfinished -= count;
    }
}

static void *worker(void *number) {
    for (double since = now();;) {
        if (untaken && (long)number < wanted) {
            take_items();
            since = now();
        } else if (now() - since < AWAKE_SECONDS) {
            wait_briefly(since);
        } else {
            pthread_mutex_lock(&lock);
            while (!untaken || (long)number >= wanted) pthread_cond_wait(&posted, &lock);
            pthread_mutex_unlock(&lock);
            since = now();
        }
    }
    return NULL;
}

void in_parallel(void (*work)(const void *, long), const void *context, long items,
                 int threads) {
    pthread_t thread;
    while (started < threads && !pthread_create(&thread, NULL, worker, (void *)started)) started++;
    pthread_mutex_lock(&lock);
    current_work = work, current_context = context, current_items = items;
    wanted = threads;
    unfinished = items;
    untaken = items;  // last, because it is what lets workers in
    pthread_mutex_unlock(&lock);
    if (threads > 1) pthread_cond_broadcast(&posted);
    take_items();
    for (double since = now(); unfinished;) wait_briefly(since);
}
