/* Part of core.c: finds data races, and reads of shared memory that nothing wrote.
 *
 * Time is counted in epochs. One begins at each block, barrier and bar.warp.sync, and an access is
 * stamped with the epoch of its warp. Blocks run one after another, so an earlier access is:
 *
 *   before block_epoch       another block's, and never ordered (in shared memory, it is forgotten);
 *   before barrier_epoch     ordered by a barrier;
 *   another warp's           not ordered;
 *   before the warp's synced ordered by a bar.warp.sync of the whole warp;
 *   otherwise                ordered if the lane is the same, or if `known` says so.
 *
 * A cell keeps enough accesses that any later one which races with some access races with one that was
 * kept. So whether a race is found does not depend on which of its two accesses runs first. */

static u32 epoch, block_epoch, barrier_epoch;

/* Vector clocks: known[w][a][b] is the epoch before which lane b's accesses are ordered before lane a. */
static u32 known[32][32][32];

/* The blocks so far, to name the one that an epoch belongs to. */
static struct { u32 epoch, number; } *begun;
static u64 begun_count, unwritten_byte;

static u32 next_epoch(void) {
    if (epoch == UINT32_MAX) fail("there are too many barriers to check for races");
    return ++epoch;
}

static void begin_launch_order(i64 blocks) {
    static Scratch scratch;
    begun = reserve(&scratch, blocks * sizeof *begun), begun_count = epoch = 0;
    memset(known, 0, warp_count * sizeof *known);
}

static void order_block(void) {
    barrier_epoch = next_epoch();
    for (Warp *w = warps; w < warps + warp_count; w++) w->epoch = w->synced = barrier_epoch;
}

static void begin_block_order(void) {
    order_block();
    begun[begun_count].epoch = block_epoch = barrier_epoch, begun[begun_count++].number = block_number;
}

/* The lanes of `mask` have met at a bar.warp.sync, or have ended. Each learns what the others knew. */
static void order_lanes(Warp *w, u32 mask) {
    if (!launch.check_races) return;
    w->epoch = next_epoch();
    if (mask == UINT32_MAX) {
        w->synced = w->epoch;
        return;
    }
    u32(*clocks)[32] = known[w - warps], joined[32] = {0};
    LANES_IN(a, mask) LANES(b) joined[b] = MOST(joined[b], clocks[a][b]);
    LANES_IN(b, mask) joined[b] = w->epoch;
    LANES_IN(a, mask & w->live) memcpy(clocks[a], joined, sizeof joined);
}

/* One lane's access to one cell. Accesses before the epoch `oldest` are forgotten. */
typedef struct { Access access; u32 synced, oldest, space; u64 at; } Visit;

/* The lanes of an earlier access that are not ordered before a visit. */
INLINE u32 unordered(Access earlier, Visit v) {
    if (earlier.epoch < barrier_epoch) return earlier.epoch >= v.oldest && earlier.epoch < block_epoch ? earlier.lanes : 0;
    if (WARP_OF(earlier.site ^ v.access.site)) return earlier.lanes;
    u32 lanes = earlier.epoch < v.synced ? 0 : earlier.lanes & ~v.access.lanes;
    if (earlier.epoch == v.access.epoch) return lanes;
    const u32 *clock = known[WARP_OF(earlier.site)][__builtin_ctz(v.access.lanes)];
    LANES_IN(l, lanes) lanes &= ~((u32)(earlier.epoch < clock[l]) << l);
    return lanes;
}

INLINE int conflict(u32 site, u32 other) { return (site | other) & IS_WRITE && !(site & other & IS_ATOMIC); }

static u32 thread_of(u32 site, u32 lanes) { return 32 * WARP_OF(site) + __builtin_ctz(lanes); }

/* Fails, unless a read of unwritten memory is waiting to be reported. Then only a race on that same
 * byte takes its place, since a race names the write that came too late. */
static void race(Access earlier, u32 lanes, Visit v) {
    static const char *const kinds[] = {"a read", "a write", "an atomic read", "an atomic write"};
    const int size = current->bits / 8 * current->count;
    if (message[0] && !(v.space == SHARED && (v.at ^ unwritten_byte) < (u64)size)) return;
    u64 block = begun_count - 1;
    while (begun[block].epoch > earlier.epoch) block--;
    message[0] = 0, launch.lines[1] = code[earlier.site >> PC_SHIFT].line, blame(v.space, v.at);
    fail("data race on %s memory at %#lx: %s at line %ld by thread %u of block %u is not ordered with %s by thread %u",
         space_names[v.space], v.at, kinds[earlier.site & KIND], launch.lines[1], thread_of(earlier.site, lanes),
         begun[block].number, kinds[v.access.site & KIND], thread_of(v.access.site, v.access.lanes));
}

/* The block runs on to its next barrier, in case a write that races with this read turns up. */
static void read_unwritten(Visit v) {
    if (message[0]) return;
    unwritten_byte = v.at, launch.limit = LEAST(launch.limit, warps[WARP_OF(v.access.site)].instructions + (1 << 20));
    fail_later("thread %u reads shared memory at %#lx that nothing wrote", thread_of(v.access.site, v.access.lanes), v.at);
}

/* ld.global.nc reads through a cache that no write updates, so not even a barrier makes it safe. */
static void check_noncoherent(const Cell *cell, Visit v) {
    Access write = cell->write.epoch ? cell->write : cell->others;
    while (!(write.site & IS_WRITE) && write.next) write = spilled[write.next];
    if (!(write.site & IS_WRITE) || message[0]) return;
    launch.lines[1] = code[write.site >> PC_SHIFT].line, blame(GLOBAL, v.at);
    fail("thread %u reads global memory at %#lx with .nc, but thread %u wrote it in this launch",
         thread_of(v.access.site, v.access.lanes), v.at, thread_of(write.site, write.lanes));
}

INLINE u32 check(Access earlier, Visit v) {
    u32 lanes = unordered(earlier, v);
    if (lanes && conflict(earlier.site, v.access.site)) race(earlier, lanes, v);
    return lanes;
}

/* Checks a read or an atomic against a cell's list, and adds it. Among accesses of the same kind:
 *   - one that is ordered before it is dropped, since what races with that races with this too;
 *   - one from an earlier block is enough alone, since it races with all that conflicts with this;
 *   - one from another warp is enough with this one, since no thread is ordered after both. */
static void add_to_list(Cell *cell, Visit v) {
    Access kept[3 * 32], witness = {0}, added = v.access;
    int count = 0;
    for (Access earlier = cell->others;; earlier = unspill(earlier.next)) {
        u32 lanes = check(earlier, v);
        if (earlier.epoch < v.oldest) {
        } else if ((earlier.site ^ added.site) & KIND) {
            kept[count++] = earlier;
        } else if (lanes && (earlier.epoch < block_epoch || WARP_OF(earlier.site ^ added.site))) {
            witness = earlier;
        } else if (earlier.epoch == added.epoch && earlier.site == added.site) {
            added.lanes |= lanes;
        } else if (lanes) {
            kept[count] = earlier, kept[count++].lanes = lanes;
        }
        if (!earlier.next) break;
    }
    for (int k = 0; k < count; k++)
        if (!witness.epoch || (kept[k].site ^ added.site) & KIND) kept[k].next = added.next, added.next = spill(kept[k]);
    witness.next = added.next;
    if (witness.epoch >= block_epoch) added.next = spill(witness), added.site |= CROWDED;
    else if (witness.epoch) added = witness;
    cell->others = added;
}

INLINE void visit_to_write(Cell *cell, Visit v) {
    check(cell->others, v);
    for (Access earlier = cell->others; earlier.next;) check(earlier = unspill(earlier.next), v);
    *cell = (Cell){.write = v.access};
}

/* The usual cases of add_to_list, without taking the list apart. */
INLINE void visit_to_add(Cell *cell, Visit v) {
    Access *head = &cell->others;
    const u32 differences = head->site ^ v.access.site;
    if (head->epoch >= barrier_epoch && (differences & (KIND | CROWDED)) == CROWDED) return;
    if (head->next || (differences & KIND && head->epoch >= v.oldest)) add_to_list(cell, v);
    else if (head->epoch == v.access.epoch && !differences) head->lanes |= v.access.lanes;
    else if (!unordered(*head, v)) *head = v.access;
    else if (head->epoch >= block_epoch) add_to_list(cell, v);
}

/* `space` and `is_plain_write` are constants in each copy of this. */
INLINE void visit_request(const Warp *w, const Instruction *in, u64 space, int is_plain_write, const u64 *addresses,
                          u32 lanes, u32 skipped) {
    const u32 kind = (in->op != LD) * IS_WRITE | (in->op == ATOM || in->flags & ATOMIC) * IS_ATOMIC;
    const u64 size = in->bits / 8 * in->count, shift = __builtin_ctz(size), reads = in->op != ST;
    Visit v = {{w->epoch, SITE(in - code, w - warps, kind), 0, 0}, w->synced, space == SHARED ? block_epoch : 1, space, 0};
    Page page = 0;
    u64 page_number = ~0ul;
    LANES_IN(l, lanes) {
        const u64 at = *addresses++;
        if (skipped >> l & 1) continue;
        if (at >> PAGE_SHIFT != page_number) page_number = at >> PAGE_SHIFT, page = page_of(space, at, shift);
        Cell *cell = CELLS(page) + (at % PAGE_SIZE >> UNIT_SHIFT(page));
        v.access.lanes = 1u << l;
        for (v.at = at; v.at < at + size; v.at += 1 << UNIT_SHIFT(page), cell++) {
            if (cell->write.epoch >= v.oldest) check(cell->write, v);
            else if (space == SHARED && reads) read_unwritten(v);
            else if (space == SHARED) cell->write = v.access; /* An atomic store counts as a first write too. */
            if (is_plain_write) visit_to_write(cell, v);
            else visit_to_add(cell, v);
            if (space == GLOBAL && !is_plain_write && in->flags & NONCOHERENT) check_noncoherent(cell, v);
        }
    }
}

/* `addresses` has one for each of `lanes`. The `skipped` lanes read memory that nothing may write. */
static void check_races(const Warp *w, const Instruction *in, u64 space, const u64 *addresses, u32 lanes, u32 skipped) {
    const int is_plain_write = in->op == ST && !(in->flags & ATOMIC);
    if (space == SHARED && is_plain_write) visit_request(w, in, SHARED, 1, addresses, lanes, 0);
    else if (space == SHARED) visit_request(w, in, SHARED, 0, addresses, lanes, 0);
    else if (is_plain_write) visit_request(w, in, GLOBAL, 1, addresses, lanes, 0);
    else visit_request(w, in, GLOBAL, 0, addresses, lanes, skipped);
}
