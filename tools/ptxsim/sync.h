/* Part of core.c: the instructions at which lanes and warps wait for each other. */

/* Opens each bar.warp.sync whose lanes are all waiting with the same mask, at whatever line. */
static u32 open_warp_barriers(Warp *w) {
    u32 here = 0, ready = 0;
    for (u32 left = w->at_sync, together; left; left &= ~together) {
        u32 pc = w->pc[__builtin_ctz(left)];
        together = left & lanes_at(w, pc);
        if (code[pc].op == SYNCWARP) here |= together;
    }
    for (u32 alike; here; here &= ~alike) {
        u32 mask = w->wants[__builtin_ctz(here)];
        alike = here & lanes_equal(w->wants, mask);
        if (!(mask & w->live & ~alike)) ready |= alike, order_lanes(w, mask);
    }
    return ready;
}

/* Lanes wait at a .sync until all that their masks name are there, or have ended. Returns those that go on. */
static u32 gather(Warp *w, const Instruction *in, u32 arriving) {
    const u64 *masks = w->rows[in->s[3]];
    u32 pc = in - code, ready = 0;
    if (arriving == UINT32_MAX) { /* The usual case: the whole warp, and each lane names the whole warp. */
        u32 common = UINT32_MAX;
        LANES(l) common &= w->wants[l] = masks[l];
        if (common == UINT32_MAX) {
            if (in->op == SYNCWARP) order_lanes(w, common);
            park(w, common, pc + 1);
            return common;
        }
    }
    LANES_IN(l, arriving) {
        w->wants[l] = masks[l];
        if (!(masks[l] >> l & 1)) fail("thread %u is not in its own mask %#x", w->first_thread + l, w->wants[l]);
    }
    park(w, arriving, pc), w->at_sync |= arriving;
    if (in->op == SYNCWARP) {
        ready = open_warp_barriers(w);
    } else {
        u32 here = w->at_sync & lanes_at(w, pc), absent = w->live & ~here;
        if (!absent) ready = here;
        else LANES_IN(l, here) ready |= (u32) !(w->wants[l] & absent) << l;
    }
    for (u32 l = 0; l < 32; l++) w->pc[l] += ready >> l & 1;
    w->at_sync &= ~ready;
    return ready;
}

static int shuffle_source(int mode, int lane, u64 b, u64 c) {
    int segment = c >> 8 & 31, first = lane & segment, edge = first | (c & 31 & ~segment), by = b & 31;
    int from = mode == UP ? lane - by : mode == DOWN ? lane + by : mode == BFLY ? lane ^ by : first | (by & ~segment);
    return (mode == UP ? from >= edge : from <= edge) ? from : -1;
}

static void exchange(Warp *w, const Instruction *in, u32 lanes) {
    const u64 *a = w->rows[in->s[0]], *b = w->rows[in->s[1]], *c = w->rows[in->s[2]];
    if (!lanes || in->op == SYNCWARP) return;
    const u32 live = w->live, mode = in->mode;
    Row out, flag = {0};
    if (in->op == SHFL) {
        LANES(l) {
            int from = shuffle_source(mode, l, b[l], c[l]);
            flag[l] = from >= 0;
            out[l] = from < 0 ? a[l] : (w->wants[l] & live) >> from & 1 ? a[from] : POISON * 0x01010101u;
        }
    } else if (in->op == VOTE) {
        const u32 votes = true_lanes(a);
        LANES(l) {
            u32 mask = w->wants[l] & live, yes = votes & mask;
            out[l] = mode == BALLOT ? yes : mode == ANY ? yes != 0 : (yes == mask) | ((mode == UNI) & !yes);
        }
    } else if (in->op == MATCH) {
        u32 low[32], high[32];
        LANES(l) low[l] = a[l], high[l] = in->bits == 64 ? a[l] >> 32 : 0;
        LANES(l) {
            u32 mask = w->wants[l] & live, peers = mask & lanes_equal(low, low[l]) & lanes_equal(high, high[l]);
            flag[l] = peers == mask, out[l] = mode == ALL && peers != mask ? 0 : peers;
        }
    } else {
        LANES(l) out[l] = a[l];
        LANES_IN(l, lanes) LANES_IN(k, w->wants[l] & live & ~(1u << l)) out[l] = combine(in, out[l], a[k], 0);
    }
    write_row(w, in->d[0], out, lanes), write_row(w, in->d[1], flag, lanes);
}

/* Called when no lane can move. Opens the barrier, or fails; returns 0 once the block has ended. */
static int open_barrier(int count) {
    i64 waiting = 0, yes = 0, number = -1;
    const Instruction *first = NULL;
    u32 first_thread = 0;
    Time last = {0};
    if (message[0]) longjmp(failure, 1);
    for (Warp *w = warps; w < warps + count; w++)
        LANES_IN(l, w->at_sync) {
            current = &code[w->pc[l]];
            u32 mask = w->wants[l] & w->live, alike = w->at_sync & lanes_at(w, w->pc[l]) & lanes_equal(w->wants, w->wants[l]);
            fail("lanes %#x of mask %#x never arrive for thread %u", mask & ~alike, w->wants[l], w->first_thread + l);
        }
    for (Warp *w = warps; w < warps + count; w++)
        LANES_IN(l, w->at_barrier) {
            const Instruction *in = current = &code[w->pc[l]];
            i64 own = (u32)w->rows[in->s[0]][l];
            if (!first) first = in, first_thread = w->first_thread + l;
            if (in != first) {
                launch.lines[1] = first->line;
                fail("barrier deadlock: thread %u waits here, but thread %u at line %ld", w->first_thread + l, first_thread, first->line);
            }
            if (waiting++ && own != number) fail("barrier deadlock: threads wait at barriers %ld and %ld", own, number);
            number = own, yes += w->rows[in->s[1]][l] & 1, last = later(last, w->now);
        }
    for (Warp *w = warps; w < warps + count; w++) {
        LANES_IN(l, w->at_barrier) {
            const Instruction *in = &code[w->pc[l]++];
            w->rows[in->d[0]][l] = in->mode == POPC ? yes : in->mode == AND ? yes == waiting : yes > 0;
            w->now = w->branched = last;
        }
        w->at_barrier = 0;
    }
    order_block();
    return waiting > 0;
}
