// The map's stages, one after another.
#include "core/host.hpp"
#include "core/host_map.hpp"
#include "reference/reference.hpp"

namespace rowgrad::detail::reference {

void Reference::map_keys(const Call& call, const MapRequest& request) const {
  const FloatMode mode;
  validate_offsets(call, {&request.batch, 1});
  const host::MapStages stages(call, request);
  const int32_t tables = call.layout.view.table_count;
  stages.find(0, request.batch.id_count);
  stages.end_finding();
  if (!stages.job.changes_map) return;
  for (int32_t table = 0; table < tables; ++table) stages.choose(table);
  stages.end_choosing();
  for (int32_t table = 0; table < tables; ++table) stages.commit(table);
  stages.fill_rows(0, 1);
  stages.end();
}

void Reference::flush(const Call& call, const Storage& storage, const Storage& home) const {
  host::flush_chunk({call.layout, storage, home}, 0, 1);
}

}  // namespace rowgrad::detail::reference
