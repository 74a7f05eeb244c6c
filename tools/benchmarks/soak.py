"""Memory use and checkpoint pauses with 100,000 active streams, over SOAK_MINUTES (20)."""

import os
import time

import msgpack
import zmq

import harness

STREAM_COUNT, SAMPLES_PER_MESSAGE, MESSAGES_PER_SECOND = 100_000, 16, 20_000


def main() -> None:
    address, minutes = harness.find_free_address(), os.environ.get("SOAK_MINUTES", 20)
    command = harness.make_engine_command(harness.make_pull_source(address))
    noise, sent_count = harness.get_noise(), 0
    with harness.run_process(command), zmq.Context() as context, context.socket(zmq.PUSH) as sender:
        sender.linger = 0
        sender.connect(address)
        start_time = time.monotonic()
        for minute in range(1, int(minutes) + 1):
            while (elapsed := time.monotonic() - start_time) < 60 * harness.SCALE * minute:
                due_count = min(
                    int(elapsed * MESSAGES_PER_SECOND), sent_count + MESSAGES_PER_SECOND
                )
                for number in range(sent_count, sent_count := due_count):
                    chunk_index, stream = divmod(number, STREAM_COUNT)
                    index = chunk_index * SAMPLES_PER_MESSAGE
                    chunk = noise[stream * 5 + index :][:SAMPLES_PER_MESSAGE].tobytes()
                    message = {"stream": f"s{stream}", "index": index, "samples": chunk}
                    sender.send(msgpack.packb(message | {"dtype": "<f8"}))
                time.sleep(0.005)
            metrics = harness.fetch_metrics()
            print(
                f"{minute:>3} min  {metrics['streams']:,.0f} streams"
                f"  {metrics['messages_total']:,.0f} messages"
                f"  {metrics['process_resident_memory_bytes'] / 1e6:.0f} MB"
                f"  {metrics['checkpoints_total']:.0f} checkpoints"
                f"  paused {metrics['checkpoint_pause_seconds_total'] / elapsed:.2%}"
                f"  longest {metrics['checkpoint_longest_pause_seconds'] * 1e3:.1f} ms",
                flush=True,
            )
