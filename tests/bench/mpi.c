// mpi SECONDS SIZE...: on two ranks, prints a line for each size, with the seconds that a message
// takes one way in a ping-pong, and in a stream. tools/mpi-bench compiles and runs it.

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { most_in_window = 64, most_window_bytes = 1 << 26, fewest_batches = 3, most_batches = 4096 };

typedef struct {
  int rank;
  int size;
  char* buffer;
} Test;

// MPICH yields after every idle poll, which takes longer than a short message. A rank here has a
// core of its own, so this takes the C library's place.
int sched_yield(void) { return 0; }

// Each of these gives the number of messages that it has timed.

static int ping_pong(const Test* test) {
  for (int sender = 0; sender < 2; ++sender) {
    if (test->rank == sender) {
      MPI_Send(test->buffer, test->size, MPI_BYTE, 1 - sender, 0, MPI_COMM_WORLD);
    } else {
      MPI_Recv(test->buffer, test->size, MPI_BYTE, sender, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
  }
  return 2;
}

static int stream(const Test* test) {
  const int fitting = most_window_bytes / test->size;
  const int window = fitting < most_in_window ? fitting : most_in_window;
  MPI_Request requests[most_in_window];
  MPI_Status statuses[most_in_window];
  for (int index = 0; index < window; ++index) {
    char* const place = test->buffer + (size_t)index * (size_t)test->size;
    if (test->rank == 0) {
      MPI_Isend(place, test->size, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests[index]);
    } else {
      MPI_Irecv(place, test->size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &requests[index]);
    }
  }
  MPI_Waitall(window, requests, statuses);
  MPI_Barrier(MPI_COMM_WORLD);
  return window;
}

static int by_value(const void* left, const void* right) {
  const double difference = *(const double*)left - *(const double*)right;
  return (difference > 0) - (difference < 0);
}

// Gives the median of short batches, so that it leaves out the warm-up and any preemption.
static double seconds_per_message(int (*step)(const Test*), const Test* test, double seconds) {
  static double batches[most_batches];
  const int steps = 1 + 16384 / (test->size + 256);
  const double end = MPI_Wtime() + seconds;
  size_t count = 0;
  for (int goes_on = 1; goes_on; MPI_Bcast(&goes_on, 1, MPI_INT, 0, MPI_COMM_WORLD)) {
    int messages = 0;
    const double start = MPI_Wtime();
    for (int done = 0; done < steps; ++done) {
      messages += step(test);
    }
    batches[count++] = (MPI_Wtime() - start) / messages;
    goes_on = count < fewest_batches || (count < most_batches && MPI_Wtime() < end);
  }
  qsort(batches, count, sizeof batches[0], by_value);
  return batches[count / 2];
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  Test test = {.buffer = aligned_alloc(4096, most_window_bytes)};
  MPI_Comm_rank(MPI_COMM_WORLD, &test.rank);
  memset(test.buffer, 1, most_window_bytes);
  for (int word = 2; word < argc; ++word) {
    test.size = atoi(argv[word]);
    const double alone = seconds_per_message(ping_pong, &test, atof(argv[1]));
    const double streamed = seconds_per_message(stream, &test, atof(argv[1]));
    if (test.rank == 0) {
      printf("%g %g\n", alone, streamed);
    }
  }
  free(test.buffer);
  return MPI_Finalize();
}
