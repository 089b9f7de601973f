// What each link of a chain does in one band.
#pragma once

#include <array>

#include "ops/chain/call.h"

namespace gradops {

class Band {
 public:
  Band(const ChainCall& chain, Index number);

  // The rows of an array that the band needs: its own, and those that windows reach.
  Range rows_of(Index array) const { return held_[array]; }
  Index bytes_of(Index array, Range rows) const;

  const ChainCall& chain;
  Range images;

 private:
  friend class LinkCall;
  struct Rows {
    Range input, output;  // along the link's Axis
  };
  Rows rows_for(const Link& link) const;
  Range own(Index rows) const;

  Index part_ = 0, parts_ = 1;  // of one image
  std::vector<Range> held_;
};

// A link's call for one band. places[array] is where the band's part of an inner array, or of a
// sum, goes.
class LinkCall final : public Call {
 public:
  LinkCall(const Band& band, const Link& link, List<void*> places);

  Shape integers(const char* name) const override;
  Index integer(const char* name) const override { return outer().integer(own(name).c_str()); }
  double real(const char* name) const override { return outer().real(own(name).c_str()); }
  bool flag(const char* name) const override { return outer().flag(own(name).c_str()); }
  bool has(const char* name) const override { return outer().has(own(name).c_str()); }

 private:
  using Sizes = std::array<Index, kOtherAxes + 3>;
  const Call& outer() const { return band_.chain.attributes; }
  std::string own(const char* name) const { return link_.prefix + name; }
  Buffer part_of(Index array, Range rows, void* place);

  const Band& band_;
  const Link& link_;
  const Band::Rows rows_;
  std::vector<Sizes> shapes_;
  mutable Sizes sizes_, padding_low_, padding_high_;
};

}  // namespace gradops
