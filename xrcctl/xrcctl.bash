# shellcheck shell=bash
# Completion for xrcctl(1). It never offers domain names, which are other users' text.

_xrcctl() {
  local cur=${COMP_WORDS[COMP_CWORD]} prev=${COMP_WORDS[COMP_CWORD - 1]} words=() offer i
  [[ $prev == = ]] && prev=${COMP_WORDS[COMP_CWORD - 2]}
  [[ $cur == = ]] && cur=
  for ((i = 1; i < COMP_CWORD; i++)); do
    case ${COMP_WORDS[i]} in
      -s | -t | --socket | --timeout | --dir | --out | --days | --owner | --count | --interval)
        [[ ${COMP_WORDS[i + 1]} == = ]] && ((i++))
        ((i++))
        ;;
      -*) ;;
      *) words+=("${COMP_WORDS[i]}") ;;
    esac
  done
  local command="${words[0]-} ${words[1]-}" in_domain="domain prefix job uid rail"

  COMPREPLY=()
  case $prev in
    -s | --socket | --dir | --out)
      compopt -o default 2>/dev/null
      return
      ;;
    uid | --owner)
      mapfile -t COMPREPLY < <(compgen -u -- "$cur")
      return
      ;;
    -t | --timeout | --days | --count | --interval) return ;;
  esac

  if [[ $cur == -* ]]; then
    offer="--json --socket --timeout --help --version"
    case $command in
      "node drain") offer+=" --wait" ;;
      "top "*) offer+=" --count --interval" ;;
      "cert init") offer+=" --dir --days" ;;
      "cert issue") offer+=" --dir --days --out --owner" ;;
    esac
  elif ((${#words[@]} == 0)); then
    offer="node device domain client queue qp connection peer cert top help"
  elif ((${#words[@]} == 1)); then
    case ${words[0]} in
      node) offer="show check drain resume help" ;;
      domain) offer="show why destroy help" ;;
      peer) offer="show ping evict help" ;;
      top) offer="domain job uid rail help" ;;
      cert) offer="init issue help" ;;
      device | client | queue | qp | connection) offer="show help" ;;
    esac
  elif [[ $prev == state ]]; then
    case ${words[0]} in
      qp) offer="RESET INIT RTR RTS SQD SQE ERR" ;;
      connection) offer="connecting waiting-for-domain established" ;;
      peer) offer="idle dialling up down" ;;
    esac
  elif [[ " $in_domain node pid qpn rank " != *" $prev "* ]]; then
    case $command in
      "domain "*) offer=$in_domain ;;
      "node show") offer="job" ;;
      "device show") offer="job rail" ;;
      "client show" | "queue show") offer="$in_domain pid rank" ;;
      "qp show") offer="$in_domain node pid rank qpn state" ;;
      "connection show") offer="$in_domain node pid rank state" ;;
      "peer show") offer="node job state" ;;
      "peer ping") ((${#words[@]} >= 3)) && offer="rail" ;;
      "top "*) offer="domain job uid rail" ;;
    esac
  fi
  mapfile -t COMPREPLY < <(compgen -W "${offer-}" -- "$cur")
}

complete -F _xrcctl xrcctl
