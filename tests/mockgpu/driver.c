/* A stand-in for the CUDA runtime, the driver and cuBLAS: "H100"s whose memory is the host's and whose kernels do
   nothing. It counts what the host asks for, and keeps CUDA's rules for the capture of graphs.

   run.py gives a trivial body to each call that is not defined here. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cuda.h>
#include <driver_types.h>

/* ---- Counts and errors ---- */

/* In the order of the fields of `Counts` in __init__.py. */
enum {
  LAUNCHES, OUTSIDE, TRITON, BLAS, TO_DEVICE, BYTES_TO_DEVICE, TO_HOST, SYNCS, EVENT_WAITS, ALLOCATIONS, PINS,
  CAPTURED, GRAPH_LAUNCHES, N_COUNTS
};
long mock_counts[N_COUNTS];

static void add(int which, long amount) { __sync_fetch_and_add(&mock_counts[which], amount); }

/* Whether this thread is within a graph that Inductor compiled. */
static __thread int compiled_depth;
void mock_enter_compiled(int change) { compiled_depth += change; }

/* Whether operators.py computes the values of this thread's present operator, so that copies need not. */
static __thread int is_dry;
static int is_always_dry;
void mock_dry(int on) { is_dry = on; }
void mock_always_dry(int on) { is_always_dry = on; }

static __thread int last_error;
static int fail(int error) { return last_error = error; }
int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
  int error = last_error;
  last_error = 0;
  return error;
}

const char *cudaGetErrorString(int error) {
  switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated: return "operation failed due to a previous error during capture";
    case cudaErrorStreamCaptureUnjoined: return "capturing stream has unjoined work";
    case cudaErrorStreamCaptureIsolation: return "dependency created on uncaptured work in another stream";
    case cudaErrorStreamCaptureImplicit: return "operation would make the legacy stream depend on a capturing stream";
    case cudaErrorCapturedEvent: return "operation not permitted on an event last recorded in a capturing stream";
    case cudaErrorLaunchFailure: return "unspecified launch failure";
    default: return "invalid argument";
  }
}
const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = cudaGetErrorString(error);
  return 0;
}

/* ---- Streams, events and the capture of graphs ---- */

/* A recorded copy or, without `from`, the work that Python knows under the number `size`. */
typedef struct { void *to; const void *from; size_t size; } Node;
typedef struct Graph { Node *nodes; long n_nodes, n_launches, id; int mode, is_invalid; pthread_t thread; } Graph;
/* `work` counts a stream's captured launches, and `joined` those that another stream has waited for. */
typedef struct Stream { Graph *capture; long work, joined; struct Stream *next; } Stream;
typedef struct { int is_recorded; Graph *capture; Stream *stream; long work; } Event;

static Stream *streams;
static Graph *capture; /* torch allows one capture at a time */
static __thread int thread_mode = cudaStreamCaptureModeGlobal;
static int (*run_in_python)(long);
void mock_set_runner(int (*runner)(long)) { run_in_python = runner; }

/* The handles of the default streams are small numbers. */
static Graph *capture_of(Stream *stream) { return (size_t)stream > 2 ? stream->capture : 0; }
int mock_is_capturing(Stream *stream) { return capture_of(stream) != 0; }

static int invalidate(int error) {
  if (capture) capture->is_invalid = 1;
  return fail(error);
}

/* Fail if a capture forbids this thread the calls that CUDA names "potentially unsafe". */
static int check_unsafe(void) {
  Graph *graph = capture;
  if (!graph || graph->mode == cudaStreamCaptureModeRelaxed || thread_mode == cudaStreamCaptureModeRelaxed) return 0;
  int is_global = graph->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
  int is_own = pthread_equal(graph->thread, pthread_self());
  return is_global || is_own ? invalidate(cudaErrorStreamCaptureUnsupported) : 0;
}

static void record(Graph *graph, Node node) {
  graph->nodes = realloc(graph->nodes, (graph->n_nodes + 1) * sizeof node);
  graph->nodes[graph->n_nodes++] = node;
}
void mock_record(Stream *stream, long number) { record(stream->capture, (Node){0, 0, number}); }

/* Count one piece of work, as launched or as captured. */
static int submit(Stream *stream, int which) {
  Graph *graph = capture_of(stream);
  if (graph) {
    stream->work++;
    graph->n_launches++;
    add(CAPTURED, 1);
    return graph->is_invalid ? fail(cudaErrorStreamCaptureInvalidated) : 0;
  }
  add(which, 1);
  if (which == TRITON || which == BLAS) add(LAUNCHES, 1);
  if (which != TO_DEVICE && which != TO_HOST && !compiled_depth) add(OUTSIDE, 1);
  return 0;
}

int cudaStreamCreate(Stream **made) {
  *made = calloc(1, sizeof(Stream));
  (*made)->next = __atomic_exchange_n(&streams, *made, __ATOMIC_SEQ_CST);
  return 0;
}
int cudaStreamCreateWithFlags(Stream **made) { return cudaStreamCreate(made); }
int cudaStreamCreateWithPriority(Stream **made) { return cudaStreamCreate(made); }

int cudaDeviceGetStreamPriorityRange(int *least, int *most) {
  *least = 0;
  *most = -5;
  return 0;
}

int cudaThreadExchangeStreamCaptureMode(int *mode) {
  int before = thread_mode;
  thread_mode = *mode;
  *mode = before;
  return 0;
}

int cudaStreamBeginCapture(Stream *stream, int mode) {
  static long n_captures;
  if ((size_t)stream <= 2 || capture) return fail(cudaErrorStreamCaptureUnsupported);
  Graph *graph = malloc(sizeof *graph);
  *graph = (Graph){.id = ++n_captures, .mode = mode, .thread = pthread_self()};
  capture = stream->capture = graph;
  return 0;
}

int cudaStreamEndCapture(Stream *origin, Graph **made) {
  Graph *graph = capture_of(origin);
  if (!graph) return fail(cudaErrorIllegalState);
  int error = graph->is_invalid ? cudaErrorStreamCaptureInvalidated : 0;
  for (Stream *stream = streams; stream; stream = stream->next) {
    if (!error && stream != origin && stream->joined < stream->work) error = cudaErrorStreamCaptureUnjoined;
    stream->capture = 0;
    stream->work = stream->joined = 0;
  }
  capture = 0;
  *made = error ? 0 : graph;
  return error ? fail(error) : 0;
}

int cudaStreamIsCapturing(Stream *stream, int *status) {
  Graph *graph = capture_of(stream);
  *status = !graph              ? cudaStreamCaptureStatusNone
            : graph->is_invalid ? cudaStreamCaptureStatusInvalidated
                                : cudaStreamCaptureStatusActive;
  return 0;
}

int cudaStreamGetCaptureInfo(Stream *stream, int *status, unsigned long long *id, Graph **graph) {
  if (capture_of(stream) && id) *id = stream->capture->id;
  if (capture_of(stream) && graph) *graph = stream->capture;
  return cudaStreamIsCapturing(stream, status);
}

int cudaGraphGetNodes(Graph *graph, void *nodes, size_t *count) {
  *count = graph->n_launches;
  return 0;
}

int cudaGraphInstantiate(Graph **executable, Graph *graph) {
  *executable = graph;
  return 0;
}
int cudaGraphInstantiateWithFlags(Graph **executable, Graph *graph) { return cudaGraphInstantiate(executable, graph); }

int cudaGraphLaunch(Graph *graph, Stream *stream) {
  if (capture_of(stream)) return invalidate(cudaErrorStreamCaptureUnsupported);
  add(GRAPH_LAUNCHES, 1);
  for (long k = 0; k < graph->n_nodes && !is_always_dry; k++) {
    Node node = graph->nodes[k];
    if (node.from) memmove(node.to, node.from, node.size);
    else if (run_in_python(node.size)) return fail(cudaErrorLaunchFailure);
  }
  return 0;
}

int cudaEventCreate(Event **made) {
  *made = calloc(1, sizeof(Event));
  return 0;
}
int cudaEventCreateWithFlags(Event **made) { return cudaEventCreate(made); }

int cudaEventRecordWithFlags(Event *event, Stream *stream, unsigned flags) {
  Graph *graph = flags == cudaEventRecordExternal ? 0 : capture_of(stream);
  *event = (Event){1, graph, stream, graph ? stream->work : 0};
  return 0;
}
int cudaEventRecord(Event *event, Stream *stream) { return cudaEventRecordWithFlags(event, stream, 0); }

/* A stream that waits for a captured event joins the capture. */
int cudaStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
  if (!event->is_recorded || flags == cudaEventWaitExternal) return 0;
  if (!event->capture) return capture_of(stream) ? invalidate(cudaErrorStreamCaptureIsolation) : 0;
  if (event->capture != capture) return fail(cudaErrorInvalidValue);
  if ((size_t)stream <= 2) return invalidate(cudaErrorStreamCaptureImplicit);
  stream->capture = capture;
  if (stream != event->stream && event->work > event->stream->joined) event->stream->joined = event->work;
  return 0;
}

int cudaEventQuery(Event *event) { return event->capture ? invalidate(cudaErrorCapturedEvent) : check_unsafe(); }
int cudaStreamQuery(Stream *stream) {
  return capture_of(stream) ? invalidate(cudaErrorStreamCaptureUnsupported) : check_unsafe();
}

int cudaEventSynchronize(Event *event) {
  add(EVENT_WAITS, 1);
  return cudaEventQuery(event);
}

int cudaStreamSynchronize(Stream *stream) {
  add(SYNCS, 1);
  return cudaStreamQuery(stream);
}

int cudaDeviceSynchronize(void) {
  add(SYNCS, 1);
  return capture ? invalidate(cudaErrorStreamCaptureUnsupported) : 0;
}

int cudaEventElapsedTime(float *milliseconds) {
  *milliseconds = 1;
  return 0;
}

/* ---- Memory ---- */

#define DEVICE_MEMORY (80ul << 30)
#define SLACK 4096 /* torch's allocator joins blocks that touch */

typedef struct Block { char *start; size_t size; int kind; struct Block *next; } Block;
static Block *blocks;
static size_t device_bytes;
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;

static int allocate(void **made, size_t size, int kind) {
  if (check_unsafe()) return last_error;
  if (kind == cudaMemoryTypeDevice && device_bytes + size > DEVICE_MEMORY) return fail(cudaErrorMemoryAllocation);
  *made = mmap(0, size + SLACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*made == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  add(kind == cudaMemoryTypeDevice ? ALLOCATIONS : PINS, 1);
  Block *block = malloc(sizeof *block);
  pthread_mutex_lock(&blocks_lock);
  *block = (Block){*made, size, kind, blocks};
  blocks = block;
  if (kind == cudaMemoryTypeDevice) device_bytes += size;
  pthread_mutex_unlock(&blocks_lock);
  return 0;
}

static Block *block_at(const void *address) {
  for (Block *block = blocks; block; block = block->next)
    if (block->start && (size_t)((char *)address - block->start) < block->size + SLACK) return block;
  return 0;
}

int cudaMalloc(void **made, size_t size) { return allocate(made, size, cudaMemoryTypeDevice); }
int cudaHostAlloc(void **made, size_t size) { return allocate(made, size, cudaMemoryTypeHost); }

int cudaFree(void *address) {
  Block *block = block_at(address);
  if (!block) return 0;
  if (check_unsafe()) return last_error;
  block->start = 0;
  if (block->kind == cudaMemoryTypeDevice) __sync_fetch_and_sub(&device_bytes, block->size);
  return munmap(address, block->size + SLACK);
}
int cudaFreeHost(void *address) { return cudaFree(address); }

int cudaMemGetInfo(size_t *free, size_t *total) {
  *free = DEVICE_MEMORY - device_bytes;
  *total = DEVICE_MEMORY;
  return 0;
}

static __thread int current_device;

int cudaPointerGetAttributes(struct cudaPointerAttributes *found, void *address) {
  Block *block = block_at(address);
  *found = (struct cudaPointerAttributes){block ? block->kind : 0, current_device, address, address};
  return 0;
}

/* Triton asks this of each pointer that it is given, and so refuses a tensor of the host. */
CUresult cuPointerGetAttribute(void *found, CUpointer_attribute which, CUdeviceptr address) {
  *(CUdeviceptr *)found = address;
  return block_at((void *)address) ? 0 : CUDA_ERROR_INVALID_VALUE;
}

int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind, Stream *stream) {
  int which = kind == cudaMemcpyHostToDevice ? TO_DEVICE : kind == cudaMemcpyDeviceToHost ? TO_HOST : LAUNCHES;
  if (submit(stream, which)) return last_error;
  if (capture_of(stream)) {
    if (!block_at(to) || !block_at(from)) return invalidate(cudaErrorStreamCaptureUnsupported); /* not pinned */
    if (!is_dry) record(stream->capture, (Node){to, from, size});
    return 0;
  }
  if (which == TO_DEVICE) add(BYTES_TO_DEVICE, size);
  /* An operator may read a number on the host in the middle of its work. */
  if (which == TO_HOST || !(is_dry || is_always_dry)) memmove(to, from, size);
  return 0;
}

int cudaMemcpy(void *to, const void *from, size_t size, int kind) {
  return cudaStreamSynchronize(0) ?: cudaMemcpyAsync(to, from, size, kind, 0);
}

int cudaMemsetAsync(void *to, int value, size_t size, Stream *stream) {
  if (submit(stream, LAUNCHES)) return last_error;
  if (is_dry || is_always_dry) return 0;
  if (capture_of(stream)) record(stream->capture, (Node){to, memset(malloc(size), value, size), size});
  else memset(to, value, size);
  return 0;
}
int cudaMemset(void *to, int value, size_t size) { return cudaMemsetAsync(to, value, size, 0); }

/* ---- Kernels ---- */

typedef struct { unsigned x, y, z; } Dim;
typedef struct { Dim grid, block; size_t shared; Stream *stream; } Launch;
static __thread Launch pushed;

static int launch(Dim grid, Stream *stream, int which) {
  int is_empty = !grid.x || !grid.y || !grid.z;
  if (is_empty || grid.x > 2147483647u || grid.y > 65535 || grid.z > 65535) return fail(cudaErrorInvalidConfiguration);
  return submit(stream, which);
}

unsigned __cudaPushCallConfiguration(Dim grid, Dim block, size_t shared, Stream *stream) {
  pushed = (Launch){grid, block, shared, stream};
  return 0;
}

int __cudaPopCallConfiguration(Dim *grid, Dim *block, size_t *shared, Stream **stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared = pushed.shared;
  *stream = pushed.stream;
  return 0;
}

int __cudaLaunchKernel(void *kernel, Dim grid, Dim block, void **arguments, size_t shared, Stream *stream) {
  return launch(grid, stream, LAUNCHES);
}

int cudaLaunchKernel(void *kernel, Dim grid, Dim block, void **arguments, size_t shared, Stream *stream) {
  return launch(grid, stream, LAUNCHES);
}

int cudaLaunchKernelExC(const Launch *config) { return launch(config->grid, config->stream, LAUNCHES); }
int mock_launch_triton(Stream *stream) { return submit(stream, TRITON); }

/* A package's kernels and operators go to packages.py. run.py has each `aoti_torch_cuda_*` call the second. */
static int (*interpret)(const char *path, void **arguments, void *stream);
int (*mock_call_operator)(const char *name, const char *declaration, void **arguments);

void mock_set_package_calls(void *for_kernels, void *for_operators) {
  interpret = for_kernels;
  mock_call_operator = for_operators;
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                        unsigned block_z, unsigned shared, CUstream stream, void **arguments, void **extra) {
  if (interpret) return interpret((char *)kernel, arguments, stream) ? CUDA_ERROR_LAUNCH_FAILED : 0;
  return launch((Dim){x, y, z}, (Stream *)stream, TRITON);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction kernel, void **arguments, void **extra) {
  return cuLaunchKernel(kernel, config->gridDimX, config->gridDimY, config->gridDimZ, 0, 0, 0, 0, config->hStream,
                        arguments, extra);
}

/* The handle of a module, and of its one kernel, is the path of its file. */
CUresult cuModuleGetFunction(CUfunction *kernel, CUmodule module, const char *name) {
  *kernel = (CUfunction)module;
  return 0;
}

CUresult cuModuleLoad(CUmodule *module, const char *path) {
  *module = (CUmodule)strdup(path);
  return access(path, R_OK) ? CUDA_ERROR_FILE_NOT_FOUND : 0;
}

void **__cudaRegisterFatBinary(void *binary) {
  static void *handle;
  return &handle;
}

/* torch gives its handle the present stream before each product. */
static __thread Stream *blas_stream;
int mock_launch_blas(void) { return submit(blas_stream, BLAS); }

int cublasSetStream_v2(void *handle, Stream *stream) {
  blas_stream = stream;
  return 0;
}

/* It allocates, so the first product of a thread cannot be captured. */
int cublasCreate_v2(void **handle) {
  *handle = malloc(1);
  return check_unsafe() != 0;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
  *found = 1;
  return 0;
}

/* ---- Devices ---- */

int cudaGetDeviceCount(int *count) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  *count = visible && !*visible ? 0 : atoi(getenv("MOCKGPU_DEVICES"));
  return *count ? 0 : cudaErrorNoDevice;
}
CUresult cuDeviceGetCount(int *count) { return cudaGetDeviceCount(count); }

int cudaSetDevice(int device) {
  current_device = device;
  return 0;
}

int cudaGetDevice(int *device) {
  *device = current_device;
  return 0;
}
CUresult cuCtxGetDevice(CUdevice *device) { return cudaGetDevice(device); }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
  *flags = 0;
  *is_active = 1;
  return 0;
}

/* Those of an H100, but for a small L2 cache, which Inductor clears while it tunes. */
static const struct cudaDeviceProp properties = {
    .name = "Mock H100", .major = 9, .totalGlobalMem = DEVICE_MEMORY, .warpSize = 32, .multiProcessorCount = 132,
    .l2CacheSize = 1 << 20, .maxThreadsPerBlock = 1024, .maxThreadsDim = {1024, 1024, 64},
    .maxGridSize = {2147483647, 65535, 65535}, .maxBlocksPerMultiProcessor = 32, .maxThreadsPerMultiProcessor = 2048,
    .regsPerBlock = 65536, .regsPerMultiprocessor = 65536, .memoryBusWidth = 5120, .sharedMemPerBlock = 49152,
    .sharedMemPerBlockOptin = 232448, .sharedMemPerMultiprocessor = 233472,
};

int cudaGetDeviceProperties(struct cudaDeviceProp *found) {
  *found = properties;
  return 0;
}

static int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock: return properties.maxThreadsPerBlock;
    case cudaDevAttrMaxBlockDimX ... cudaDevAttrMaxBlockDimZ: return properties.maxThreadsDim[which - cudaDevAttrMaxBlockDimX];
    case cudaDevAttrMaxGridDimX ... cudaDevAttrMaxGridDimZ: return properties.maxGridSize[which - cudaDevAttrMaxGridDimX];
    case cudaDevAttrMaxSharedMemoryPerBlock: return properties.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return properties.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return properties.sharedMemPerMultiprocessor;
    case cudaDevAttrWarpSize: return properties.warpSize;
    case cudaDevAttrMaxRegistersPerBlock: return properties.regsPerBlock;
    case cudaDevAttrMaxRegistersPerMultiprocessor: return properties.regsPerMultiprocessor;
    case cudaDevAttrMultiProcessorCount: return properties.multiProcessorCount;
    case cudaDevAttrGlobalMemoryBusWidth: return properties.memoryBusWidth;
    case cudaDevAttrL2CacheSize: return properties.l2CacheSize;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return properties.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return properties.maxBlocksPerMultiProcessor;
    case cudaDevAttrComputeCapabilityMajor: return properties.major;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    default: return 0;
  }
}

int cudaDeviceGetAttribute(int *value, int which) {
  *value = attribute(which);
  return 0;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
  return cudaDeviceGetAttribute(value, which);
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *found) {
  *found = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .ptxVersion = 90, .binaryVersion = 90, .numRegs = 32};
  return 0;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction kernel) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
  return 0;
}

static int do_nothing(void) { return 0; }

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, unsigned long long flags,
                                     int *status) {
  *function = dlsym(RTLD_DEFAULT, name) ?: do_nothing;
  if (status) *status = 0;
  return 0;
}
