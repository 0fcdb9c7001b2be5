/* Preloaded, this moves a process's clock by the seconds in the file CLOCK_FILE, as they change. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <threads.h>
#include <time.h>
#include <unistd.h>

static const long none, *volatile skew = &none;
static int (*real_clock)(clockid_t, struct timespec *);

__attribute__((constructor)) static void start(void) {
    int file = open(getenv("CLOCK_FILE"), O_RDONLY);
    skew = mmap(NULL, sizeof *skew, PROT_READ, MAP_SHARED, file, 0);
    close(file);
    real_clock = dlsym(RTLD_NEXT, "clock_gettime");
}

int clock_gettime(clockid_t clock, struct timespec *now) {
    /* An allocator may ask for the time before `start` has run. */
    int failure = real_clock ? real_clock(clock, now) : syscall(SYS_clock_gettime, clock, now);
    if (!failure && (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE))
        now->tv_sec += *skew;
    return failure;
}

int gettimeofday(struct timeval *now, void *zone) {
    struct timespec exact;
    clock_gettime(CLOCK_REALTIME, &exact);
    *now = (struct timeval){exact.tv_sec, exact.tv_nsec / 1000};
    return 0;
}

time_t time(time_t *now) {
    struct timespec exact;
    clock_gettime(CLOCK_REALTIME, &exact);
    return now ? *now = exact.tv_sec : exact.tv_sec;
}

/* The kernel waits by the true clock. A deadline on the monotonic one is a far smaller number. */
static struct timespec in_truth(struct timespec deadline) {
    deadline.tv_sec -= deadline.tv_sec > 1000000000 ? *skew : 0;
    return deadline;
}

int sem_timedwait(sem_t *semaphore, const struct timespec *deadline) {
    struct timespec until = in_truth(*deadline);
    return sem_clockwait(semaphore, CLOCK_REALTIME, &until);
}

int pthread_cond_timedwait(pthread_cond_t *on, pthread_mutex_t *lock, const struct timespec *deadline) {
    struct timespec until = in_truth(*deadline);
    clockid_t clock = until.tv_sec > 1000000000 ? CLOCK_REALTIME : CLOCK_MONOTONIC;
    return pthread_cond_clockwait(on, lock, clock, &until);
}

/* librdkafka waits with this, which inside glibc does not come through the function above. */
int cnd_timedwait(cnd_t *on, mtx_t *lock, const struct timespec *deadline) {
    int failure = pthread_cond_timedwait((pthread_cond_t *)on, (pthread_mutex_t *)lock, deadline);
    return !failure ? thrd_success : failure == ETIMEDOUT ? thrd_timedout : thrd_error;
}
