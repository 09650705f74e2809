// dxgi.dll and pdh.dll for the simulated cards, as on a German Windows with a processor's own GPU and a software
// adapter. Built for Windows, its layouts are checked against the system's headers. Built for Linux, it lets the
// rest of the rig be read through the same calls.
#include <stddef.h>
#include <string.h>
#include <wchar.h>

#include "ledger.h"

typedef struct {
    wchar_t name[128];
    uint32_t vendor, device, subsystem, revision;
    size_t own, reserved, shared;
    uint32_t luid_low, luid_high, flags;
} description;
typedef struct { wchar_t *name; uint32_t status; int64_t value; } item;
enum { RELEASE = 2, GET_DESC1 = 10, ENUM_ADAPTERS1 = 12, MAX_ITEMS = 256, NAME = 64, LUID_HIGH = 1, LUID_LOW = 0xA1B0 };
enum { NEW_DATA = 1, AS_LARGE = 0x400 };
#define MORE_DATA 0x800007D2
#define NO_INSTANCE 0x800007D1
#define NO_OBJECT 0xC0000BB8
#define BAD_ARGUMENT 0xC0000BBD
#define NOT_FOUND 0x887A0002

#ifdef CHECK_LAYOUT
#include <dxgi.h>
#include <pdh.h>
#include <pdhmsg.h>
#define SAME(ours, theirs) _Static_assert((ours) == (theirs), #theirs)
SAME(sizeof(description), sizeof(DXGI_ADAPTER_DESC1));
SAME(offsetof(description, own), offsetof(DXGI_ADAPTER_DESC1, DedicatedVideoMemory));
SAME(offsetof(description, luid_low), offsetof(DXGI_ADAPTER_DESC1, AdapterLuid.LowPart));
SAME(offsetof(description, flags), offsetof(DXGI_ADAPTER_DESC1, Flags));
SAME(sizeof(item), sizeof(PDH_FMT_COUNTERVALUE_ITEM_W));
SAME(offsetof(item, value), offsetof(PDH_FMT_COUNTERVALUE_ITEM_W, FmtValue.largeValue));
SAME(RELEASE * sizeof(void *), offsetof(IDXGIAdapter1Vtbl, Release));
SAME(GET_DESC1 * sizeof(void *), offsetof(IDXGIAdapter1Vtbl, GetDesc1));
SAME(ENUM_ADAPTERS1 * sizeof(void *), offsetof(IDXGIFactory1Vtbl, EnumAdapters1));
SAME(MORE_DATA, (uint32_t)PDH_MORE_DATA);
SAME(AS_LARGE, PDH_FMT_LARGE);
#else

typedef struct { void **methods; int number; } object;

static uint32_t release(object *self) {
    free(self);
    return 0;
}

// The processor's GPU comes first, and after the cards the first card once more, for a virtual screen.
static uint32_t describe(object *self, description *out) {
    int card = self->number - 1, cards = ledger_cards();
    *out = (description){.shared = 16ull << 30, .luid_low = LUID_LOW + card, .luid_high = LUID_HIGH};
    if (card < 0) {
        wcscpy(out->name, L"Intel(R) UHD Graphics 770");
        out->own = 128 << 20;
    } else if (card <= cards) {
        wcscpy(out->name, L"Simulated GPU");
        out->vendor = 0x1002, out->device = 0x744c, out->own = ledger_read(card % cards, "total");
    } else {
        wcscpy(out->name, L"Microsoft Basic Render Driver");
        out->flags = 2;
    }
    return 0;
}

static uint32_t enumerate(object *self, uint32_t number, object **out) {
    static void *methods[] = {[RELEASE] = release, [GET_DESC1] = describe};
    if (!ledger_cards() || number >= ledger_cards() + 3u) return NOT_FOUND;
    *(*out = malloc(sizeof **out)) = (object){methods, number};
    return 0;
}

uint32_t CreateDXGIFactory1(const unsigned char *id, object **out) {
    static void *methods[] = {[RELEASE] = release, [ENUM_ADAPTERS1] = enumerate};
    if (memcmp(id, "\x78\xae\x0a\x77\x6f\xf2\xba\x4d\xa8\x29\x25\x3c\x83\xd1\xb3\x87", 16)) return 0x80004002;
    *(*out = malloc(sizeof **out)) = (object){methods, 0};
    return 0;
}

// A query has one counter here, so the two share a handle.
typedef struct { int of_processes, count; item items[MAX_ITEMS]; wchar_t names[MAX_ITEMS][NAME]; } query;

uint32_t PdhOpenQueryW(const wchar_t *source, void *data, query **out) {
    *out = calloc(1, sizeof **out);
    return 0;
}

uint32_t PdhCloseQuery(query *self) {
    free(self);
    return 0;
}

static uint32_t add(query *self, const wchar_t *path, const wchar_t *cards, const wchar_t *processes, query **out) {
    self->of_processes = !wcscmp(path, processes);
    *out = self;
    return self->of_processes || !wcscmp(path, cards) ? 0 : NO_OBJECT;
}

uint32_t PdhAddEnglishCounterW(query *self, const wchar_t *path, void *data, query **out) {
    return add(self, path, L"\\GPU Adapter Memory(*)\\Dedicated Usage", L"\\GPU Process Memory(*)\\Dedicated Usage", out);
}

uint32_t PdhAddCounterW(query *self, const wchar_t *path, void *data, query **out) {
    return add(self, path, L"\\GPU-Adapterspeicher(*)\\Dedizierte Nutzung", L"\\GPU-Prozessspeicher(*)\\Dedizierte Nutzung", out);
}

static void note(query *self, int card, unsigned pid, uint32_t status, int64_t value) {
    char name[NAME];
    int length = pid ? sprintf(name, "pid_%u_", pid) : 0;
    sprintf(name + length, "luid_0x%08X_0x%08X_phys_0", LUID_HIGH, LUID_LOW + card);
    mbstowcs(self->names[self->count], name, NAME);
    self->items[self->count++] = (item){NULL, status, value};
}

uint32_t PdhCollectQueryData(query *self) {
    self->count = 0;
    if (!self->of_processes) note(self, -1, 0, 0, 1 << 20);
    for (int card = 0; card < ledger_cards(); card++) {
        holder holders[MAX_HOLDERS];
        unsigned game = ledger_read(card, "game");
        if (!self->of_processes) {
            note(self, card, 0, NEW_DATA, ledger_read(card, "total") - ledger_free(card));
            continue;
        }
        for (int i = ledger_holders(card, holders); i--;) note(self, card, holders[i].pid, 0, holders[i].bytes);
        if (game) note(self, card, game, NEW_DATA, ledger_read(card, "other"));
        // One process has ended before the counters were read, and one just after.
        if (game) note(self, card, game, NO_INSTANCE, 1ll << 40);
        note(self, card, 4194300, 0, 1 << 30);
    }
    return ledger_read(0, "denial");
}

uint32_t PdhGetFormattedCounterArrayW(query *self, uint32_t format, uint32_t *size, uint32_t *count, item *items) {
    uint32_t needed = self->count * (sizeof(item) + sizeof self->names[0]), given = *size;
    if (format != AS_LARGE || (given && given < needed)) return BAD_ARGUMENT;
    *size = needed, *count = self->count;
    if (!given) return MORE_DATA;
    for (int i = 0; i < self->count; i++) {
        items[i] = self->items[i];
        items[i].name = wcscpy((wchar_t *)(items + self->count) + i * NAME, self->names[i]);
    }
    return 0;
}
#endif
