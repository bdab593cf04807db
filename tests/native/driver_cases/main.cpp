// Programs over the driver's own calls, for a GPU and for the simulated driver. The first argument
// names one. Each prints what it sees, which must be the same with gpuheap and without.

#include "accounting.hpp"
#include "batches.hpp"
#include "blocks.hpp"
#include "contexts.hpp"
#include "devices.hpp"
#include "hooks.hpp"
#include "mistakes.hpp"
#include "other_captures.hpp"
#include "paused.hpp"
#include "process.hpp"
#include "sharing.hpp"
#include "streams.hpp"

int main(int count, char** arguments) {
#define CASE(name) \
  {                \
    #name, name    \
  }
  const std::map<std::string, void (*)()> cases{
      CASE(sizes_and_errors),
      CASE(ranges),
      CASE(free_waits_for_other_streams),
      CASE(stream_order),
      CASE(buffer_that_is_never_cleared),
      CASE(calls_that_run_past_the_end),
      CASE(batches_that_run_past_the_end),
      CASE(nodes_that_run_past_the_end),
      CASE(reuse_beside_a_stream_that_waits),
      CASE(detached_context),
      CASE(frees_on_a_stream_that_is_behind),
      CASE(capture_beside_allocations),
      CASE(calls_in_captures),
      CASE(capture_beside_a_free_that_waits),
      CASE(small_buffers_in_a_loop),
      CASE(fills_for_a_loop),
      CASE(reset),
      CASE(last_release),
      CASE(own_context),
      CASE(second_context),
      CASE(threads),
      CASE(send),
      CASE(receive),
      CASE(fill_what_is_free),
      CASE(mapped_by_hand),
      CASE(gives_memory_back),
      CASE(attributes),
      CASE(blocks_behind_handles),
      CASE(hopeless_request_beside_a_stream_that_waits),
      CASE(copies_between_devices),
      CASE(copy_on_another_devices_stream),
      CASE(wait_for_another_devices_context),
      CASE(device_starts_while_another_ends),
      CASE(signal_that_is_waited_for),
      CASE(thread_that_is_cancelled),
      CASE(main_thread_that_ends_alone),
      CASE(captures_in_a_loop),
      CASE(threads_with_streams_of_their_own),
      CASE(thread_that_leaves_its_work_behind),
      CASE(frees_beside_a_capture),
      CASE(free_on_a_full_device_beside_a_capture),
      CASE(short_streams_beside_a_capture),
      CASE(spill_beside_a_capture),
      CASE(reset_beside_a_capture_on_another_device),
      CASE(free_waits_during_a_capture),
      CASE(graph_on_two_streams),
      CASE(blocking_calls_on_host_memory),
      CASE(pool_blocks_that_outlast_a_reset),
      CASE(limit_on_the_size_of_files),
      CASE(free_of_another_devices_block_beside_a_capture),
      CASE(pages_for_another_device),
      CASE(two_graphs_on_two_streams),
      CASE(pool_blocks_lost_before_a_reset),
      CASE(free_in_a_program_that_sleeps_while_it_waits),
      CASE(stream_made_beside_a_full_queue),
      CASE(memory_used_beside_a_full_queue),
      CASE(uploads_of_a_cancelled_thread),
      CASE(signal_while_it_is_held),
      CASE(signal_while_it_wakes),
      CASE(signal_while_it_is_held_in_a_retain),
      CASE(retain_in_a_capture),
      CASE(reset_during_a_resume),
      CASE(launches_of_a_cancelled_thread),
      CASE(pause_after_a_reset),
      CASE(pause_after_its_own_context),
      CASE(missed_hooks)};
  words.assign(arguments, arguments + count + 1);
  cases.at(words[1])();
}
