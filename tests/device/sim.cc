// A simulated accelerator, "sim", for Paddle's custom-device interface. See simulated.py.
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "paddle/phi/backends/device_ext.h"

static thread_local bool link_is_free = false;

// Set, read and called through ctypes.
extern "C" {
void sim_free_link(int is_free) { link_is_free = is_free; }  // For this thread's copies.
double sim_link_bytes_per_second = 0;  // Of copies between host and device. 0 is unlimited.
long sim_capacity_bytes = 8L << 30;
std::atomic<long> sim_allocated_bytes{0}, sim_bytes_to_host{0}, sim_bytes_to_device{0};
std::atomic<long> sim_streams{0};  // How many were ever made.
std::atomic<long> sim_broken_rules{0};  // Calls that CUDA, or Paddle on CUDA, would have refused.
std::atomic<long> sim_step_is_queued{0};  // Setting it to 0 ends the step of `sim_queue_step`.
}

namespace {

// ---- The current device belongs to the thread, and a new thread starts on the first.

constexpr size_t kDevices = 2;
thread_local int current_device = 0;

void require(bool holds, const char* rule) {
  if (holds) return;
  ++sim_broken_rules;
  fprintf(stderr, "sim: %s\n", rule);
}

// ---- Memory. It must be readable by the host: Paddle's CPU fallback for `full` writes to it.

C_Status allocate(const C_Device, void** address, size_t size) {
  if (sim_allocated_bytes + (long)size > sim_capacity_bytes) return C_FAILED;
  *address = aligned_alloc(256, (size / 256 + 1) * 256);
  if (!*address) return C_FAILED;
  sim_allocated_bytes += size;
  return C_SUCCESS;
}

// The source is read at the end of the transfer, which is the worst case for a race.
std::function<void()> transfer(void* to, const void* from, size_t size, std::atomic<long>& counter) {
  double rate = link_is_free ? 0 : sim_link_bytes_per_second;
  return [=, &counter] {
    if (rate) std::this_thread::sleep_for(std::chrono::duration<double>(size / rate));
    memcpy(to, from, size);
    counter += size;
  };
}

// ---- Streams: a thread that runs its work in order.

class Stream {
 public:
  int device = -1;  // The null stream belongs to none.

  void push(std::function<void()> work) {
    std::lock_guard<std::mutex> lock(mutex_);
    if (!started_) std::thread([this] { run(); }).detach();
    started_ = true;
    queue_.push_back(std::move(work));
    ++pushed_;
    changed_.notify_all();
  }
  long position() { std::lock_guard<std::mutex> lock(mutex_); return pushed_; }
  bool reached(long place) { std::lock_guard<std::mutex> lock(mutex_); return done_ >= place; }
  void wait(long place) {
    std::unique_lock<std::mutex> lock(mutex_);
    changed_.wait(lock, [&] { return done_ >= place; });
  }
  void drain() { wait(position()); }

 private:
  void run() {
    std::unique_lock<std::mutex> lock(mutex_);
    for (;;) {
      changed_.wait(lock, [&] { return !queue_.empty(); });
      auto work = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      work();
      lock.lock();
      ++done_;
      changed_.notify_all();
    }
  }
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  long pushed_ = 0, done_ = 0;
  bool started_ = false;
};

struct Event { int device; Stream* stream = nullptr; long place = 0; };

// Never freed: Paddle uses them while the process exits.
std::mutex& streams_mutex = *new std::mutex;
std::vector<Stream*>& streams = *new std::vector<Stream*>;
Stream& null_stream = *new Stream;
Stream& of(C_Stream stream) { return stream ? *(Stream*)stream : null_stream; }

void require_own(const C_Device device, C_Stream s) {
  require(!s || of(s).device == device->id, "a copy on the stream of another device");
}

void drain(const C_Device device) {
  std::vector<Stream*> all;
  { std::lock_guard<std::mutex> lock(streams_mutex); all = streams; }
  for (auto* stream : all)
    if (stream->device == device->id) stream->drain();
}

C_Status status(bool ok) { return ok ? C_SUCCESS : C_FAILED; }

void add_streams(C_DeviceInterface* i) {
  i->create_stream = [](const C_Device device, C_Stream* stream) {
    std::lock_guard<std::mutex> lock(streams_mutex);
    streams.push_back(new Stream);
    streams.back()->device = device->id;
    ++sim_streams;
    *stream = (C_Stream)streams.back();
    return C_SUCCESS;
  };
  i->destroy_stream = [](const C_Device, C_Stream) { return C_SUCCESS; };
  i->query_stream = [](const C_Device, C_Stream s) { return status(of(s).reached(of(s).position())); };
  i->synchronize_stream = [](const C_Device, C_Stream s) { of(s).drain(); return C_SUCCESS; };
  i->synchronize_device = [](const C_Device device) { drain(device); return C_SUCCESS; };
  i->create_event = [](const C_Device device, C_Event* event) {
    *event = (C_Event) new Event{device->id};
    return C_SUCCESS;
  };
  i->destroy_event = [](const C_Device, C_Event event) { delete (Event*)event; return C_SUCCESS; };
  i->record_event = [](const C_Device, C_Stream s, C_Event event) {
    Event& e = *(Event*)event;
    require(!s || e.device == of(s).device, "an event on the stream of another device");
    e = {e.device, &of(s), of(s).position()};
    return C_SUCCESS;
  };
  i->query_event = [](const C_Device, C_Event event) {
    Event e = *(Event*)event;
    return status(!e.stream || e.stream->reached(e.place));
  };
  i->synchronize_event = [](const C_Device, C_Event event) {
    if (Event e = *(Event*)event; e.stream) e.stream->wait(e.place);
    return C_SUCCESS;
  };
  i->stream_wait_event = [](const C_Device, C_Stream s, C_Event event) {
    if (Event e = *(Event*)event; e.stream && !e.stream->reached(e.place))
      of(s).push([e] { e.stream->wait(e.place); });
    return C_SUCCESS;
  };
}

void add_memory(C_DeviceInterface* i) {
  i->device_memory_allocate = allocate;
  i->device_memory_deallocate = [](const C_Device device, void* address, size_t size) {
    drain(device);
    free(address);
    sim_allocated_bytes -= size;
    return C_SUCCESS;
  };
  i->device_memory_set = [](const C_Device, void* address, unsigned char value, size_t size) {
    memset(address, value, size);
    return C_SUCCESS;
  };
  i->device_memory_stats = [](const C_Device, size_t* total, size_t* available) {
    *total = sim_capacity_bytes;
    *available = sim_capacity_bytes - sim_allocated_bytes;
    return C_SUCCESS;
  };
  i->device_min_chunk_size = [](const C_Device, size_t* size) { *size = 256; return C_SUCCESS; };
  i->memory_copy_h2d = [](const C_Device, void* to, const void* from, size_t size) {
    transfer(to, from, size, sim_bytes_to_device)();
    return C_SUCCESS;
  };
  i->memory_copy_d2h = [](const C_Device, void* to, const void* from, size_t size) {
    transfer(to, from, size, sim_bytes_to_host)();
    return C_SUCCESS;
  };
  i->memory_copy_d2d = [](const C_Device, void* to, const void* from, size_t size) {
    memmove(to, from, size);
    return C_SUCCESS;
  };
  // As with CUDA and pageable memory, the host's buffer is free again once this returns.
  i->async_memory_copy_h2d = [](const C_Device, C_Stream s, void* to, const void* from, size_t size) {
    of(s).drain();
    transfer(to, from, size, sim_bytes_to_device)();
    return C_SUCCESS;
  };
  i->async_memory_copy_d2h = [](const C_Device device, C_Stream s, void* to, const void* from, size_t size) {
    require_own(device, s);
    of(s).push(transfer(to, from, size, sim_bytes_to_host));
    return C_SUCCESS;
  };
  i->async_memory_copy_d2d = [](const C_Device, C_Stream s, void* to, const void* from, size_t size) {
    of(s).push([=] { memmove(to, from, size); });
    return C_SUCCESS;
  };
}

}  // namespace

extern "C" int sim_current_device() { return current_device; }

// Occupies a stream as a training step does, for that long or until it is ended.
extern "C" void sim_queue_step(C_Stream stream, double seconds) {
  sim_step_is_queued = 1;
  of(stream).push([seconds] {
    auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
    while (sim_step_is_queued && std::chrono::steady_clock::now() < end)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    sim_step_is_queued = 0;
  });
}

extern "C" void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = (char*)"sim";
  params->sub_device_type = (char*)"v1";
  auto* i = params->interface;
  memset(i, 0, sizeof *i);
  i->size = sizeof *i;
  i->initialize = i->finalize = [] { return C_SUCCESS; };
  i->init_device = i->deinit_device = [](const C_Device) { return C_SUCCESS; };
  i->set_device = [](const C_Device device) { current_device = device->id; return C_SUCCESS; };
  i->get_device = [](const C_Device device) { device->id = current_device; return C_SUCCESS; };
  i->get_device_count = [](size_t* count) { *count = kDevices; return C_SUCCESS; };
  i->get_device_list = [](size_t* devices) {
    for (size_t id = 0; id < kDevices; ++id) devices[id] = id;
    return C_SUCCESS;
  };
  add_memory(i);
  add_streams(i);
}
