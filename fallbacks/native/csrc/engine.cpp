#include "engine.h"

#ifdef ATTN_HAL_X86
#include <cpuid.h>
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif
#elif defined(ATTN_HAL_ARM_BF16)
#include <sys/auxv.h>
#endif

namespace attn_hal {

#ifdef ATTN_HAL_X86
namespace {

struct Cpu {
  bool avx2, avx512, avx512_bf16, byte_instructions, amx;
};

struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;

  Leaf(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
};

template <class... Bits>
bool has(unsigned word, Bits... bits) {
  return ((word >> bits & 1) && ...);
}

// An extension counts only if the operating system saves its registers, which XCR0 tells.
Cpu read_cpu() {
  const Leaf basic(1, 0), extended(7, 0), further(7, 1);
  if (!has(basic.ecx, /*FMA*/ 12, /*OSXSAVE*/ 27, /*AVX*/ 28, /*F16C*/ 29)) return {};
  unsigned saved, unused;
  __asm__("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
  Cpu cpu{};
  cpu.avx2 = has(saved, 1, 2) && has(extended.ebx, /*AVX2*/ 5);
  cpu.avx512 = cpu.avx2 && has(saved, 5, 6, 7) && has(extended.ebx, /*F*/ 16, /*DQ*/ 17, /*BW*/ 30, /*VL*/ 31);
  cpu.avx512_bf16 = cpu.avx512 && extended.eax >= 1 && has(further.eax, /*BF16*/ 5);
#ifdef ATTN_HAL_INSTRUCTION_MODEL
  cpu.avx512_bf16 = cpu.avx512;
#endif
  cpu.byte_instructions = cpu.avx512_bf16 && has(extended.ecx, /*VBMI*/ 1, /*GFNI*/ 8);
  cpu.amx = cpu.byte_instructions && has(saved, 17, 18) && has(extended.edx, /*AMX-BF16*/ 22, /*AMX-TILE*/ 24);
  return cpu;
}

const Cpu& cpu() {
  static const Cpu facts = read_cpu();
  return facts;
}

// Linux kills a process that touches a tile without having asked first.
bool amx_granted() {
#if defined(ATTN_HAL_X86_BF16) && defined(ATTN_HAL_INSTRUCTION_MODEL)
  return cpu().byte_instructions;
#elif defined(ATTN_HAL_X86_BF16) && defined(__linux__)
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return cpu().amx && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace

Isa best_isa(Isa cap) {
  if (cap >= Isa::amx && amx_granted()) return Isa::amx;
  if (cap >= Isa::avx512 && cpu().avx512) return Isa::avx512;
  return cap >= Isa::avx2 && cpu().avx2 ? Isa::avx2 : Isa::generic;
}

const Engine& choose_engine(Isa isa, [[maybe_unused]] Format result) {
  if (isa == Isa::generic) return kGenericEngine;
  if (isa == Isa::avx2) return kAvx2Engine;
#ifdef ATTN_HAL_X86_BF16
  // bfloat16 holds every FP8 value exactly, but would cost float16 and float32 their precision.
  if (result == Format::bf16 && cpu().avx512_bf16) return isa == Isa::amx ? kAmxEngine : kAvx512Bf16Engine;
#endif
  return kAvx512Engine;
}

#elif defined(ATTN_HAL_ARM)

Isa best_isa(Isa cap) { return std::min(cap, Isa::neon); }

// Every aarch64 CPU has NEON, so the generic engine uses it too.
const Engine& choose_engine([[maybe_unused]] Isa isa, [[maybe_unused]] Format result) {
#ifdef ATTN_HAL_ARM_BF16
  constexpr unsigned long kHasBf16 = 1 << 14;
  if (isa == Isa::neon && result == Format::bf16 && getauxval(AT_HWCAP2) & kHasBf16) return kNeonBf16Engine;
#endif
  return kGenericEngine;
}

#else

Isa best_isa(Isa) { return Isa::generic; }

const Engine& choose_engine(Isa, Format) { return kGenericEngine; }

#endif

}  // namespace attn_hal
