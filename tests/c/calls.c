// Calls every function of mega.h, rightly and wrongly. usage: calls SCENARIO SOURCE [FILE]
// It ends with 0 if all checks hold, and writes the bytes that it has read to the files that it names.
#include <dlfcn.h>
#include <mega.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))
#define OK(call) expect(call, 0, __LINE__)
#define FAILS(kind, call) expect(call, MEGA_ERROR_KIND_##kind, __LINE__)

static void expect(MegaError *error, int kind, int line) {
    if ((error ? (int)mega_error_kind(error) : 0) != kind || (error && !*mega_error_hint(error))) {
        fprintf(stderr, "line %d: %s\n", line, error ? mega_error_message(error) : "no error");
        exit(1);
    }
    mega_error_free(error);
}

static void save(const char *path, const void *bytes, size_t size) {
    FILE *file = fopen(path, "wb");
    CHECK(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
}

static MegaLoader *loader;
static MegaModel *model;

static void *read_tensor(void *number) {
    const MegaTensorInfo *tensor = &mega_model_tensors(model)[(size_t)number];
    // The destination need not be aligned.
    char *memory = malloc(tensor->size + 1);
    OK(mega_model_read(model, &(MegaRead){tensor->name, memory + 1, tensor->size}, 1, MEGA_HOST, NULL));
    save(tensor->name, memory + 1, tensor->size);
    free(memory);
    return NULL;
}

static void on_the_host(const char *source, const char *config) {
    pthread_t threads[4];
    for (size_t number = 0; number < 4; number++) pthread_create(&threads[number], NULL, read_tensor, (void *)number);
    for (size_t number = 0; number < 4; number++) pthread_join(threads[number], NULL);

    MegaFolder *folder;
    OK(mega_prefetch(loader, &(MegaSource){source, NULL, mega_model_version(model)}, &folder));
    CHECK(!strcmp(mega_folder_version(folder), mega_model_version(model)) && !mega_model_is_stale(model));
    printf("%s\n%s\n%s\n", mega_version(), mega_folder_version(folder), mega_folder_path(folder));
    mega_folder_free(folder);

    MegaFile *file;
    MegaView *view;
    OK(mega_file_open(loader, &(MegaSource){config, NULL, NULL}, &file));
    OK(mega_model_view(model, "layers.3.w1", MEGA_HOST, &view));
    // What has been opened outlasts what opened it.
    mega_loader_free(loader), loader = NULL;
    mega_model_free(model), model = NULL;
    save("view", mega_view_data(view), mega_view_size(view));
    char text[100];
    OK(mega_file_read(file, 2, text, mega_file_size(file) - 2, MEGA_HOST));
    save("range", text, mega_file_size(file) - 2);
    FAILS(INVALID_ARGUMENT, mega_file_read(file, 3, text, mega_file_size(file) - 2, MEGA_HOST));
    FAILS(INVALID_ARGUMENT, mega_file_read(file, UINT64_MAX, text, UINT64_MAX, MEGA_HOST));
    OK(mega_file_read(file, 0, NULL, 0, MEGA_HOST));
    mega_view_free(view);
    mega_file_free(file);
}

#define CUDA(name, ...) CHECK(((int (*)())dlsym(dlopen("libcuda.so.1", RTLD_NOW), #name))(__VA_ARGS__) == 0)

static void save_from_gpu(const char *path, const void *address, size_t size) {
    void *host, *stream;
    CUDA(cuStreamCreate, &stream, 1);
    CUDA(cuMemHostAlloc, &host, size, 0);
    CUDA(cuMemcpyDtoHAsync_v2, host, address, size, stream);
    CUDA(cuStreamSynchronize, stream);
    save(path, host, size);
    CUDA(cuMemFreeHost, host);
}

static void on_a_gpu(void) {
    const MegaTensorInfo *tensor = mega_model_tensors(model);
    void *context, *memory;
    CUDA(cuInit, 0);
    CUDA(cuDevicePrimaryCtxRetain, &context, 0);
    CUDA(cuCtxSetCurrent, context);
    CUDA(cuMemAlloc_v2, &memory, tensor->size);
    OK(mega_model_read(model, &(MegaRead){tensor->name, memory, tensor->size}, 1, 0, NULL));
    save_from_gpu(tensor->name, memory, tensor->size);
    CUDA(cuMemFree_v2, memory);
    MegaView *view;
    OK(mega_model_view(model, "layers.3.w1", 0, &view));
    save_from_gpu("view", mega_view_data(view), mega_view_size(view));
    mega_view_free(view);
    FAILS(DEVICE, mega_model_view(model, "layers.3.w1", 7, &view));
}

static void with_wrong_arguments(const char *source) {
    MegaLoader *no_loader;
    MegaModel *no_model;
    MegaFolder *no_folder;
    MegaFile *no_file;
    MegaView *no_view;
    FAILS(INVALID_ARGUMENT, mega_loader_new(NULL, 0, NULL));
    FAILS(INVALID_ARGUMENT, mega_loader_new(NULL, 1, &no_loader));
    FAILS(INVALID_ARGUMENT, mega_loader_new(&(MegaSetting){"MEGA_CACHE_LIMT", "1GB"}, 1, &no_loader));
    FAILS(INVALID_ARGUMENT, mega_loader_new(&(MegaSetting){"MEGA_CACHE_LIMIT", "much"}, 1, &no_loader));
    FAILS(INVALID_ARGUMENT, mega_loader_new(&(MegaSetting){"MEGA_CACHE_LIMIT", NULL}, 1, &no_loader));
    FAILS(INVALID_ARGUMENT, mega_loader_take_warnings(loader, NULL, NULL));
    FAILS(INVALID_ARGUMENT, mega_model_open(NULL, &(MegaSource){source, NULL, NULL}, &no_model));
    FAILS(INVALID_ARGUMENT, mega_model_open(loader, NULL, &no_model));
    FAILS(INVALID_ARGUMENT, mega_model_open(loader, &(MegaSource){NULL, NULL, NULL}, &no_model));
    FAILS(INVALID_ARGUMENT, mega_model_open(loader, &(MegaSource){"\xff", NULL, NULL}, &no_model));
    FAILS(UNSUPPORTED, mega_model_open(loader, &(MegaSource){"ftp://models/llama", NULL, NULL}, &no_model));
    FAILS(NOT_FOUND, mega_model_open(loader, &(MegaSource){source, "fp16", NULL}, &no_model));
    FAILS(NOT_FOUND, mega_prefetch(loader, &(MegaSource){source, NULL, "0123456789ab"}, &no_folder));
    FAILS(NOT_FOUND, mega_file_open(loader, &(MegaSource){"s3://models/absent.json", NULL, NULL}, &no_file));
    FAILS(NOT_FOUND, mega_model_view(model, "absent", MEGA_HOST, &no_view));

    const MegaTensorInfo *tensors = mega_model_tensors(model);
    const uint64_t size = tensors[0].size;
    char *memory = malloc(size);
    const MegaRead right = {tensors[0].name, memory, size};
    FAILS(NOT_FOUND, mega_model_read(model, (MegaRead[]){right, {"absent", memory, size}}, 2, MEGA_HOST, NULL));
    FAILS(INVALID_ARGUMENT, mega_model_read(model, (MegaRead[]){right, {tensors[1].name, memory, size}}, 2, MEGA_HOST, NULL));
    FAILS(INVALID_ARGUMENT, mega_model_read(model, &(MegaRead){right.name, memory, size - 1}, 1, MEGA_HOST, NULL));
    FAILS(INVALID_ARGUMENT, mega_model_read(model, &(MegaRead){right.name, NULL, size}, 1, MEGA_HOST, NULL));
    FAILS(INVALID_ARGUMENT, mega_model_read(model, NULL, 1, MEGA_HOST, NULL));
    FAILS(INVALID_ARGUMENT, mega_model_read(model, &right, 1, -2, NULL));
    FAILS(DEVICE, mega_model_read(model, &right, 1, 100, NULL));
    OK(mega_model_read(model, NULL, 0, MEGA_HOST, NULL));
    free(memory);
    mega_view_free(NULL), mega_file_free(NULL), mega_folder_free(NULL), mega_error_free(NULL);
}

// The store refuses one shard while the others are on their way. The memory is freed at once.
static void with_a_failing_read(void) {
    const size_t count = mega_model_tensor_count(model);
    MegaRead *reads = calloc(count, sizeof *reads);
    for (size_t number = 0; number < count; number++) {
        const MegaTensorInfo *tensor = &mega_model_tensors(model)[number];
        reads[number] = (MegaRead){tensor->name, malloc(tensor->size), tensor->size};
    }
    FAILS(ACCESS_DENIED, mega_model_read(model, reads, count, MEGA_HOST, NULL));
    for (size_t number = 0; number < count; number++) free(reads[number].destination);
    free(reads);
}

static void print(const char *warning, void *file) { fprintf(file, "%s\n", warning); }

int main(int argc, char **argv) {
    CHECK(argc >= 3);
    OK(mega_loader_new(&(MegaSetting){"MEGA_CACHE_DIR", "own-cache"}, 1, &loader));
    OK(mega_model_open(loader, &(MegaSource){argv[2], NULL, NULL}, &model));
    if (!strcmp(argv[1], "host")) on_the_host(argv[2], argv[3]);
    else if (!strcmp(argv[1], "gpu")) on_a_gpu();
    else if (!strcmp(argv[1], "wrong")) with_wrong_arguments(argv[2]);
    else if (!strcmp(argv[1], "failing")) with_a_failing_read();
    else if (!strcmp(argv[1], "stale")) CHECK(mega_model_is_stale(model)), OK(mega_loader_take_warnings(loader, print, stdout));
    else CHECK(!"the scenario is known");
    mega_model_free(model);
    mega_loader_free(loader);
}
