// Calls work(context, item) for each item under `items`, on up to `threads` threads.
// Only one thread may call it at a time.
void in_parallel(void (*work)(const void *, long), const void *context, long items, int threads);
