// Calls work(job, item) for each item under `items`, on up to `threads` threads.
// Only one thread may call it at a time.
void in_parallel(void (*work)(const void *, long), const void *job, long items, int threads);
