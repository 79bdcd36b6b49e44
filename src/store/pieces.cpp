#include "store/pieces.h"

namespace tierflow {

Piece& Pieces::intern(Record& record, std::size_t first_byte, std::size_t size_bytes) {
  const Key key{record.id, first_byte, size_bytes};
  if (const auto known = ids_.find(key); known != ids_.end()) return pieces_[known->second];
  Piece& piece = unused();
  piece = {{piece.id}, &record, first_byte, size_bytes};
  ids_.emplace(key, piece.id);
  return piece;
}

Piece& Pieces::unused() {
  constexpr std::size_t kMostPieces = std::size_t{1} << 18;
  for (std::size_t tries = 0; pieces_.size() >= kMostPieces && tries < pieces_.size(); ++tries) {
    Piece& piece = pieces_[next_reused_++ % pieces_.size()];
    if (piece.placed() || piece.leases > 0) continue;
    ids_.erase({piece.record->id, piece.first_byte, piece.size_bytes});
    return piece;
  }
  return pieces_.emplace_back(Piece{{static_cast<PieceId>(pieces_.size())}});
}

}  // namespace tierflow
