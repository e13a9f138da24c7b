/* Part of core.c: its types, the state of a launch, and small helpers.
 *
 * native.py reads the named enums and the first four structs from this file, so they hold only i64s. */

#ifdef __AVX2__
#include <immintrin.h>
#endif
#include <fenv.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uint8_t u8;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int64_t i64;
typedef u64 Row[32];

enum Op {
    MOV, ADD, SUB, MAD, MAD_HI, DIV, REM, ABS, NEG, MIN, MAX, AND, OR, XOR, NOT, SHL, SHR, POPC, CLZ,
    BREV, BFIND, BFE, BFI, BMSK, SZEXT, PRMT, SHF, LOP3, DP4A, SELP, SETP, CVT, PACK, ISSPACE, CLOCK,
    ACTIVEMASK, UNPACK, ADDC, SUBC,
    FADD, FSUB, FMUL, FMA, FDIV, FABS, FNEG, FMIN, FMAX, COPYSIGN, SQRT, RCP, FSETP, F2F, FROUND, F2I, I2F,
    LD, ST, ATOM, SHFL, VOTE, MATCH, REDUX, SYNCWARP, BAR, BRA, EXIT, TRAP, NOP
};
enum Mode { UP = 100, DOWN, BFLY, IDX, ALL, ANY, UNI, BALLOT, EXCH, CAS, INC, DEC };
enum Flag {
    LEFT = 1, CLAMP = 2, SHIFTAMT = 4, FTZ = 8, SAT = 16, RZ = 32, RM = 64, RP = 128, ATOMIC = 256, NONCOHERENT = 512
};
enum Relation { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };
enum Space { GENERIC, GLOBAL, SHARED, LOCAL, PARAM, CONST, SPACES, WINDOW_SHIFT = 56 };
enum Rejoin { EARLIEST, POST_DOMINATOR, NEVER };
enum FixedRow {
    ZERO, SINK, TID_X, TID_Y, TID_Z, CTAID_X, CTAID_Y, CTAID_Z, LANEID, WARPID, SMID,
    LANEMASK_EQ, LANEMASK_LT, LANEMASK_LE, LANEMASK_GT, LANEMASK_GE, FIXED_ROWS
};

typedef struct {
    i64 op, line, counted, guard, negated, bits, is_signed, to_bits, to_signed, mode, flags;
    i64 space, count, offset, target, join, clocks, latency, d[4], s[5];
} Instruction;

typedef struct {
    i64 line, issued, lanes, sectors, conflicts;
} Tally;

typedef struct {
    i64 warp_instructions, thread_instructions, issue_slots;
    i64 load_requests, load_sectors, store_requests, store_sectors, l1_misses, distinct_sectors;
    i64 l1_clocks, busiest_block_l1_clocks;
    i64 shared_requests, shared_wavefronts, bank_conflicts, local_requests, local_sectors;
    i64 atomic_requests, atomic_lanes, atomic_sectors, hottest_atomic, shared_atomics;
    i64 warp_clocks, longest_clocks, longest_instructions, longest_loads;
} Totals;

/* The last row is the answer: what each line that ran did, or the lines and the global address of a fault. */
typedef struct {
    i64 code, code_size, rows, initial, grid[3], block[3], sizes[6], params, constants;
    i64 ranges, range_count, read_only, read_only_count, check_races, seed, rejoin, limit, sms, miss_latency;
    i64 tallies, tally_count, lines[2], address;
} Launch;

/* A point in a warp's life, as a clock and as the length of its chain of dependent global loads. */
typedef struct { i64 clock, loads; } Time;

/* One side of a branch: its lanes run alone until they reach `join`. */
typedef struct { u32 lanes, join; } Path;

typedef struct {
    Row *rows;
    Time *ready; /* When each row's value arrives. */
    Time now, branched, stalled;
    Path paths[64];
    u32 pc[32], wants[32], live, at_sync, at_barrier, first_thread, depth;
    u32 epoch, synced; /* See races.h. */
    i64 instructions;
} Warp;

typedef struct { u64 key, value; } Entry;
typedef struct { Entry *entries; u64 size, used; } Table;

enum { QUANTUM = 20000, L1_BITS = 13, POISON = 0xA5, MAX_SHARED = 1 << 18 };

#define LANES(l) for (int l = 0; l < 32; l++)
#define LANES_IN(l, mask) for (u32 left_ = (mask), l; left_ && (l = __builtin_ctz(left_), 1); left_ &= left_ - 1)
#define INLINE static inline __attribute__((always_inline))
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define MOST(a, b) ((a) > (b) ? (a) : (b))

static const char *const space_names[] = {"generic", "global", "shared", "local", "param", "const"};

/* One launch runs at a time: the caller holds Python's lock. */
static Launch launch;
static Totals totals;
static const Instruction *code, *current;
static Tally *tallies; /* One for each instruction. */
static Warp warps[32];
static int warp_count;
static u8 *memory[SPACES];
static Table touched, contended;
static u64 l1[1 << L1_BITS], word_seen[MAX_SHARED / 4], block_number, random_state;
static jmp_buf failure;
static char message[300];

/* The first fault is the one reported. It does not stop the launch by itself. */
static void report(const char *format, va_list arguments) {
    if (message[0]) return;
    int size = vsnprintf(message, 250, format, arguments);
    snprintf(message + size, 50, ", in block %lu", block_number);
    launch.lines[0] = current->line;
}

/* Notes where the fault that is about to be reported lies, so that Python can name the buffer. */
static void blame(u64 space, u64 at) {
    if (!message[0] && space == GLOBAL) launch.address = at;
}

static void fail_later(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format), report(format, arguments), va_end(arguments);
}

static _Noreturn void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format), report(format, arguments), va_end(arguments);
    longjmp(failure, 1);
}

/* Memory that is kept from one launch to the next, since fresh pages cost more than a small launch. */
typedef struct { void *start; u64 size; } Scratch;

static void *reserve(Scratch *scratch, u64 size) {
    if (size > scratch->size) {
        free(scratch->start), *scratch = (Scratch){0};
        if (!(scratch->start = aligned_alloc(64, (size + 63) / 64 * 64))) fail("the host is out of memory");
        scratch->size = size;
    }
    return scratch->start;
}

static u64 hash(u64 key) { return key * 0x9E3779B97F4A7C15; }
static u64 ones(u64 count) { return count >= 64 ? ~0ul : (1ul << count) - 1; }
static u64 extend(u64 value, int bits, int is_signed) {
    u64 sign = (u64)is_signed << (bits - 1);
    return ((value & ones(bits)) ^ sign) - sign;
}

static Time later(Time a, Time b) { return (Time){MOST(a.clock, b.clock), MOST(a.loads, b.loads)}; }

static u64 random_below(u64 count) {
    random_state = random_state * 6364136223846793005 + 1442695040888963407;
    return (random_state >> 32) % count;
}

static void shuffle(u32 *order, u64 count) {
    for (u64 k = 0; k < count; k++) {
        u64 other = random_below(k + 1);
        order[k] = order[other], order[other] = k;
    }
}

/* The value of a key that is not zero; it starts at zero. */
static u64 *value_of(Table *table, u64 key) {
    if (2 * table->used >= table->size) {
        Table old = *table;
        table->size = MOST(4 * old.size, 256), table->used = 0;
        table->entries = calloc(table->size, sizeof(Entry));
        for (u64 k = 0; k < old.size; k++)
            if (old.entries[k].key) *value_of(table, old.entries[k].key) = old.entries[k].value;
        free(old.entries);
    }
    for (u64 k = hash(key) >> 32;; k++) {
        Entry *entry = &table->entries[k & (table->size - 1)];
        if (!entry->key) entry->key = key, table->used++;
        if (entry->key == key) return &entry->value;
    }
}
