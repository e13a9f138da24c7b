/* Part of core.c: shadow memory, which remembers who accessed each byte. races.h says what it keeps.
 *
 * Memory is shadowed in pages, each made when it is first accessed. A page has one cell for each
 * unit, and its unit is the smallest access that it has seen: a page of words has a quarter of the
 * cells of a page of bytes. All is cut from large chunks, so clearing is quick. */

/* An access that some lanes of one warp made. The kind is a set of two bits. */
enum { IS_WRITE = 1, IS_ATOMIC = 2 };
typedef struct {
    u32 epoch; /* Zero for no access at all. */
    u32 site;  /* The instruction, the warp and the kind: see SITE. */
    u32 lanes;
    u32 next; /* The rest of a list, as an index in `spilled`, or zero. */
} Access;

/* CROWDED says that another warp made an access of the same kind since the last barrier. */
enum { KIND = 3, CROWDED = 4, WARP_SHIFT = 3, PC_SHIFT = 8 };
#define SITE(pc, warp, kind) ((u32)(pc) << PC_SHIFT | (u32)(warp) << WARP_SHIFT | (kind))
#define WARP_OF(site) ((site) >> WARP_SHIFT & 31)

/* `write` is the last plain write, and its `next` is not used. `others` heads a list of what came since. */
typedef struct { Access write, others; } Cell;

enum { PAGE_SHIFT = 8, PAGE_SIZE = 1 << PAGE_SHIFT, CHUNK_CELLS = 1 << 16, KEPT_CHUNKS = 64, MAX_CHUNKS = 1 << 15 };

/* A page is known by the address of its cells, with the logarithm of its unit in the low bits. */
typedef u64 Page;
#define UNIT_SHIFT(page) ((page) & 7)
#define CELLS(page) ((Cell *)((page) & ~7ul))

static Page shared_pages[MAX_SHARED / PAGE_SIZE];
static Table global_pages;
static Scratch chunks[MAX_CHUNKS];
static u64 cells_used;
static Access *spilled;
static u32 spilled_size, spilled_used = 1, first_free;

/* Returns the index of a copy of `access`. It may move `spilled`. */
static u32 spill(Access access) {
    u32 index = first_free;
    if (index) first_free = spilled[index].next;
    else index = spilled_used++;
    if (index >= spilled_size) {
        Access *larger = realloc(spilled, (2ul * index + 1024) * sizeof(Access));
        if (!larger) fail("the host is out of memory");
        spilled = larger, spilled_size = 2 * index + 1024;
    }
    spilled[index] = access;
    return index;
}

/* Frees a spilled access, and returns it. */
INLINE Access unspill(u32 index) {
    Access access = spilled[index];
    spilled[index].next = first_free, first_free = index;
    return access;
}

static u32 copy_list(u32 index) {
    if (!index) return 0;
    Access access = spilled[index];
    access.next = copy_list(access.next);
    return spill(access);
}

/* A page with the given unit, which remembers all that `old` did, if there is one. */
static Page refined(Page old, int shift) {
    const u64 count = PAGE_SIZE >> shift;
    if (cells_used % CHUNK_CELLS + count > CHUNK_CELLS) cells_used += -cells_used % CHUNK_CELLS;
    if (cells_used / CHUNK_CELLS == MAX_CHUNKS) fail("there is too much memory to check for races");
    Cell *cells = (Cell *)reserve(&chunks[cells_used / CHUNK_CELLS], CHUNK_CELLS * sizeof(Cell)) + cells_used % CHUNK_CELLS;
    cells_used += count;
    if (!old) memset(cells, 0, count * sizeof(Cell));
    for (u64 k = 0; old && k < count; k++) {
        cells[k] = CELLS(old)[k >> (UNIT_SHIFT(old) - shift)];
        cells[k].others.next = copy_list(cells[k].others.next);
    }
    return (Page)cells | shift;
}

/* The page that holds `at`, with a unit of at most `1 << shift` bytes. */
INLINE Page page_of(u64 space, u64 at, u64 shift) {
    Page *page = space == SHARED ? &shared_pages[at >> PAGE_SHIFT] : value_of(&global_pages, at >> PAGE_SHIFT);
    if (!*page || UNIT_SHIFT(*page) > shift) *page = refined(*page, shift);
    return *page;
}

static void clear_shadow(void) {
    memset(shared_pages, 0, (launch.sizes[SHARED] / PAGE_SIZE + 1) * sizeof(Page));
    free(global_pages.entries), global_pages = (Table){0};
    for (u64 k = KEPT_CHUNKS; k < MAX_CHUNKS && chunks[k].start; k++) free(chunks[k].start), chunks[k] = (Scratch){0};
    cells_used = 0, spilled_used = 1, first_free = 0;
}
