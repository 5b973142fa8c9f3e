// A node of a tree sees the first `visible` slots, and after those a slot for each bit that is set
// in its `ancestors`.
#include <stdint.h>

// The slot of the token that has this position in the node's own text.
static inline long slot_in_tree(uint64_t ancestors, long visible, long position) {
    if (position < visible) return position;
    for (long passed = visible; passed < position; passed++) ancestors &= ancestors - 1;
    return visible + __builtin_ctzll(ancestors);
}
