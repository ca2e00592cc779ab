// A profiler as NVTX sees one. It writes each range's start and end to the file FAKE_RANGES.
// It is compiled against NVIDIA's own header, and NVIDIA's own library calls it.
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

static FILE *ranges;
// Ids have 64 bits.
static _Atomic nvtxRangeId_t next_id = 1ull << 40;

static nvtxRangeId_t start(const char *name) {
    nvtxRangeId_t id = next_id++;
    fprintf(ranges, "start %llu %s\n", (unsigned long long)id, name);
    return id;
}

static void end(nvtxRangeId_t id) { fprintf(ranges, "end %llu\n", (unsigned long long)id); }

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_export_table) {
    const NvtxExportTableCallbacks *callbacks = get_export_table(NVTX_ETID_CALLBACKS);
    NvtxFunctionTable table;
    unsigned size;
    if (!callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size)) return 0;
    ranges = fopen(getenv("FAKE_RANGES"), "w");
    setlinebuf(ranges);
    *table[NVTX_CBID_CORE_RangeStartA] = (NvtxFunctionPointer)start;
    *table[NVTX_CBID_CORE_RangeEnd] = (NvtxFunctionPointer)end;
    return 1;
}
