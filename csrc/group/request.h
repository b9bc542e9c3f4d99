// Calls on the CPU, from when they are posted until they end.
#pragma once

#include "backend/backend.h"
#include "group/recorder.h"
#include "membership/notice.h"

namespace dist_c10d {

class CpuCall;

/// That of a blocking call lies on its caller's stack. One that has a `work` is on the heap, and is
/// deleted when it ends.
struct Request {
  /// Takes the call's name and results.
  using Epilogue = void (*)(const char*, const std::vector<at::Tensor>&);

  explicit Request(const CallInfo& call) : call(call) {}
  Request(const Request&) = delete;
  virtual ~Request() = default;

  CallInfo call;
  /// Its caller waits for it straight after posting it.
  bool is_blocking = true;
  Request* next = nullptr;
  /// What is left for the thread that sees it end, since the engine's may not touch autograd's
  /// state. It may be set until then.
  Epilogue epilogue = nullptr;

  // The group's.
  std::shared_ptr<CpuCall> work;
  Recorder::Ticket ticket{};
  std::atomic<int>* in_flight = nullptr;

  // The progress engine's.
  bool is_pending = true;
  uint64_t alarm = 0;
  Clock::duration waited{};
  /// What it threw, if anything.
  std::exception_ptr exception;
  /// It was dropped because the group had failed.
  bool was_abandoned = false;
  /// The group rank that a received message came from.
  int source = kAnySource;

  std::optional<Cause> error;
  std::atomic<bool> has_ended = false;
};

struct CollectiveRequest : Request {
  using Request::Request;

  /// From its turn on, this is called until it returns true, or throws.
  virtual bool advance() = 0;
};

struct MessageRequest : Request, Message {
  MessageRequest(const CallInfo& call, const Message& message) : Request(call), Message(message) {}

  /// Runs once the message's bytes have moved.
  virtual void deliver() = 0;
};

}  // namespace dist_c10d
