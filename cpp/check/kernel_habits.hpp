#pragma once

#include <bitset>
#include <cctype>

#include "check/blocks.hpp"

namespace gpuheap::check {

// What is known of how one kernel treats its arguments: from its name, for the families that do
// most of a job's work, and from the junk that its launches have shown.
class KernelHabits {
 public:
  enum class Family : std::uint8_t {
    Other,
    Contiguous,  // PyTorch's elementwise kernel for operands without gaps.
    Strided,     // Its other ones.
    Reduction,   // PyTorch's too.
    Lists,       // And that of its optimizers.
    Ufunc,       // CuPy's.
    Product,     // Matrix products, convolutions and attention.
  };

  explicit KernelHabits(std::string_view symbol) {
    std::string name(symbol);
    for (char& each : name)
      each = static_cast<char>(std::tolower(static_cast<unsigned char>(each)));
    const auto has = [&](auto... parts) { return ((name.find(parts) != name.npos) || ...); };
    if (has("6native29vectorized_elementwise_kernel")) {
      family_ = Family::Contiguous;
      element_size_ = element_size_in(symbol);
    } else if (has("6native18elementwise_kernel", "6native27unrolled_elementwise_kernel")) {
      family_ = Family::Strided;
      inputs_ = has("fillfunctor") ? 0 : has("15cudafunctor_add", "13binaryfunctor") ? 2 : 1;
    } else if (has("6native13reduce_kernel")) {
      family_ = Family::Reduction;
    } else if (has("6native") && has("25multi_tensor_apply_kernel")) {
      family_ = Family::Lists;
    } else if (name.starts_with("cupy_") && has("__", "cupy_fill", "cupy_sum") && !has("scatter")) {
      family_ = Family::Ufunc;
    } else if (has("nvjet", "gemm", "gemv", "xmma", "cutlass", "cublas", "cudnn", "convolve",
                   "fprop", "dgrad", "wgrad", "winograd", "flash", "fmha")) {
      family_ = Family::Product;
      // A convolution by an implicit product need not begin at its pointers.
      is_plain_product_ = has("nvjet", "gemm") && !has("group", "implicit");
    }
  }

  // For a word that is in no live block. A slot that has once held an address of the host, or a
  // freed one, is one that the library does not always set.
  void saw_junk(const Word& word) {
    constexpr int kBitsOfAnAddress = 47;
    if (word.value >> (kBitsOfAnAddress - 1) == 1) junk_[word.slot % junk_.size()] = true;
  }

  // For a word that is in a live block. `output` is the word that has the
  // address of a block which no work has had before, if any has.
  [[nodiscard]] bool is_pointer(const Word& word, const Checked& block, const Word* output) const {
    // A small struct can end in padding, but these families have nothing there but operands.
    const bool has_plain_structs = family_ != Family::Other && family_ != Family::Product;
    if (word.is_whole_argument || (!word.may_be_stale && has_plain_structs)) return true;
    if (is_junk(word.slot)) return false;
    if (!word.may_be_stale) return true;
    switch (family_) {
      case Family::Product:
        return !lies_amid_junk(word.slot);
      case Family::Reduction:  // Its input follows two tables of offsets, which are mostly unset.
        return word.bytes_to_end == kTail;
      case Family::Strided:  // The output and the inputs follow one such table.
        return output != nullptr && output->bytes_to_end <= kTail && word.slot >= output->slot &&
               word.slot <= output->slot + inputs_;
      case Family::Contiguous:
        return false;
      default:  // Padding never comes first, and an array fills from its front.
        return word.is_first && (family_ == Family::Ufunc || word.value == block.layout.span.begin);
    }
  }

  // For a word that is known to be a pointer.
  [[nodiscard]] Reach reach(const Word& word) const {
    switch (family_) {
      case Family::Other:
        return Reach::Anywhere;
      case Family::Contiguous:
        return Reach::Onwards;
      case Family::Product:  // One with plain arguments is a program's own, and may take an offset.
        return is_plain_product_ && word.may_be_stale ? Reach::AtPointer : Reach::Anywhere;
      default:
        return Reach::AtPointer;
    }
  }

  // How many bytes from each of its pointers on the launch is sure to touch.
  [[nodiscard]] std::size_t extent(const Work& launch) const {
    return std::max<std::size_t>(element_size_ * launch.leading_count, 1);
  }

 private:
  static constexpr std::size_t kTail = 64;

  // Zero except for arithmetic, where all operands have the type of the functor's first parameter.
  static std::size_t element_size_in(std::string_view symbol) {
    for (const std::string_view functor : {"Functor_addI", "FunctorOnSelf_addI", "10MulFunctorI",
                                           "10DivFunctorI", "11FillFunctorI"}) {
      const std::size_t at = symbol.find(functor);
      if (at == symbol.npos) continue;
      // A product of halves is worked out in floats, and an outer functor has the operands' type.
      const std::size_t outer = symbol.find("aryFunctorI");
      const std::string_view type = symbol.substr(symbol.find('I', std::min(at, outer)) + 1);
      if (type.starts_with('d') || type.starts_with('l')) return sizeof(double);
      if (type.starts_with('f') || type.starts_with('i')) return sizeof(float);
      if (type.starts_with("N3c104Half") || type.starts_with("N3c108BFloat16")) return 2;
    }
    return 0;
  }

  [[nodiscard]] bool is_junk(std::size_t slot) const { return junk_[slot % junk_.size()]; }

  // A stretch that was never set is a piece of the host's stack, which is full of its addresses.
  [[nodiscard]] bool lies_amid_junk(std::size_t slot) const {
    const auto any_of_three = [&](std::size_t first) {
      return is_junk(first) || is_junk(first + 1) || is_junk(first + 2);
    };
    return any_of_three(slot + 1) && any_of_three(slot + junk_.size() - 3);
  }

  Family family_ = Family::Other;
  int inputs_ = 0;
  std::size_t element_size_ = 0;
  bool is_plain_product_ = false;
  std::bitset<512> junk_;  // By slot, wrapping around.
};

}  // namespace gpuheap::check
