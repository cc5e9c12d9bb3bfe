// Runs the kernels under an emulator for emulated.py: `emulated LIBRARY ARENA`. It prints where it has mapped the
// arena. Then each line of its input names a function of the library and an argument, and each line of its output is a
// result.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>

int main(int, char** arguments) {
  void* const library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return std::fputs(dlerror(), stderr), 1;
  const int file = open(arguments[2], O_RDWR);
  void* const arena = mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (arena == MAP_FAILED) return std::perror(arguments[2]), 1;
  char name[64];
  for (long value = reinterpret_cast<long>(arena);;) {
    std::printf("%ld\n", value);
    std::fflush(stdout);
    if (std::scanf("%63s %ld", name, &value) != 2) return 0;
    value = reinterpret_cast<long (*)(long)>(dlsym(library, name))(value);
  }
}
