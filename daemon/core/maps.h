// Small helpers for ordered maps. A group is a map's value that is itself a container.
#ifndef DAEMON_CORE_MAPS_H_
#define DAEMON_CORE_MAPS_H_

namespace xrcm::daemon {

// A pointer to the value under `key`, or null.
template <typename Map, typename Key>
auto* Find(Map& map, const Key& key) {
  auto found = map.find(key);
  return found == map.end() ? nullptr : &found->second;
}

template <typename Map, typename Key>
const typename Map::mapped_type& FindOrEmpty(const Map& map, const Key& key) {
  static const typename Map::mapped_type kEmpty{};
  const auto* found = Find(map, key);
  return found ? *found : kEmpty;
}

// Erases the group too once it is empty.
template <typename Map, typename Key, typename Member>
void EraseFromGroup(Map& map, const Key& key, const Member& member) {
  const auto group = map.find(key);
  if (group == map.end()) return;
  group->second.erase(member);
  if (group->second.empty()) map.erase(group);
}

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_MAPS_H_
