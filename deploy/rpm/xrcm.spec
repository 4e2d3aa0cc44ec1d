# Packages the tree that tools/package has made. Nothing is compiled here.
#
# The programs find their parts relative to themselves, so the tree stays whole in one directory,
# and the system's directories get links into it. The package xrcm takes every file that no other
# names.
%global home /usr/lib/xrcm
%global libdir /usr/lib64
%global units xrcmd.socket xrcmd-handover.socket xrcmd.service

# The libraries in the tree's lib/xrcm are its own: neither offered to the system nor asked of it.
%global __provides_exclude_from ^%{home}/lib/(xrcm/|libfabric/|libsofthca)
%global __requires_exclude ^(%{xrcm_brought})
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w1.gzdio
%global _binary_filedigest_algorithm 8

Name: xrcm
Version: %{xrcm_version}
Release: 1
Summary: XRC connection manager for InfiniBand and RoCE
License: Apache-2.0
Requires: libxrcm = %{version}-%{release}
Requires(post): systemd
Requires(preun): systemd
Recommends: libxrcm-fi

%description
With XRC (eXtended Reliable Connection), a process needs one queue pair for each
remote node, and not one for each remote process. xrcm keeps the state that the
processes of a node then share in one daemon, which stays out of the data path.

This package has the daemon, the commands and the simulator. The licences of the
libraries that they bring are in %{home}/share/doc/xrcm/licenses.

%package -n libxrcm
Summary: XRC connection manager - client library

%description -n libxrcm
Programs use this library to join a job's XRC domain, to publish their receive
queues and to connect to other nodes through the daemon in the package xrcm.

%package -n libxrcm-devel
Summary: XRC connection manager - development files
Requires: libxrcm = %{version}-%{release}
Requires: rdma-core-devel

%description -n libxrcm-devel
The C and C++ headers of the client library, and its files for pkg-config and
CMake.

%package -n libxrcm-fi
Summary: XRC connection manager - libfabric provider
Requires: libxrcm = %{version}-%{release}

%description -n libxrcm-fi
This provider lets unmodified MPI programs, and other users of libfabric, run
over XRC connections that the daemon in the package xrcm manages.

%install
list=%{_topdir}/xrcm.files
mkdir -p %{buildroot}%{home}
cd %{buildroot}
cp -R %{xrcm_tree}/. .%{home}
# Some versions of rpm find the dependencies of executable files only.
find .%{home}/lib -type f -name '*.so*' -exec chmod 755 {} +

# link DIRECTORY PATH...
link() {
  directory=$1 && shift
  mkdir -p ".$directory"
  ln -sr "$@" ".$directory"
}
link /usr/bin .%{home}/bin/*
link /usr/include .%{home}/include/*
link /usr/libexec .%{home}/libexec/*
link /usr/share .%{home}/share/xrcm
# A tree from conda-forge also has libxrcm-protobuf-c, which libxrcm looks for beside itself.
link %{libdir} $(find .%{home}/lib -maxdepth 1 -type f -name 'libxrcm*')
ln -s libxrcm.so.0 .%{libdir}/libxrcm.so
link %{libdir}/libfabric .%{home}/lib/libfabric/*
link %{libdir}/cmake .%{home}/lib/cmake/*
mv .%{home}/share/man .%{home}/share/bash-completion usr/share
mv .%{home}/lib/systemd .%{home}/lib/sysusers.d usr/lib
mv .%{home}/lib/pkgconfig .%{libdir}
sed -i -e 's|^prefix=.*|prefix=/usr|' -e 's|^libdir=.*|libdir=%{libdir}|' \
  -e 's| -Wl,-rpath[^ ]*||' .%{libdir}/pkgconfig/xrcm.pc
# A copy in /usr/local must not take the packaged daemon's place.
sed -i -E 's|^(Exec\w+=)xrcmd|\1/usr/bin/xrcmd|' usr/lib/systemd/system/xrcmd.service
install -D -m 644 -t etc/xrcm .%{home}/share/xrcm/xrcmd.toml

{
  find usr ! -type d -printf '/%%p\n'
  find usr/lib/xrcm -type d -printf '%%%%dir /%%p\n'
} | grep -vE '/usr/lib64/|/include(/|$)|/lib/(libxrcm|libfabric|cmake)' >"$list"

%files -f %{_topdir}/xrcm.files
%dir /etc/xrcm
%config(noreplace) /etc/xrcm/xrcmd.toml

%files -n libxrcm
%dir %{home}
%dir %{home}/lib
%{home}/lib/libxrcm*.so.0
%{libdir}/libxrcm*.so.0

%files -n libxrcm-devel
%{home}/include
%{home}/lib/cmake
%{home}/lib/libxrcm.so
/usr/include/xrcm
%{libdir}/cmake/xrcm
%{libdir}/libxrcm.so
%{libdir}/pkgconfig/xrcm.pc

%files -n libxrcm-fi
%{home}/lib/libfabric
%dir %{libdir}/libfabric
%{libdir}/libfabric/libxrcm-fi.so

# $1 is how many versions of the package will be installed. In an image, systemd is not running.
%post
systemd-sysusers xrcm.conf || :
if [ "$1" -eq 1 ]; then systemctl --quiet enable %{units} || :; fi
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || :
  if [ "$1" -eq 1 ]; then
    systemctl start xrcmd.service || :
  else
    # Stopping the daemon would empty its descriptor store and end every job on the node, so an
    # upgrade restarts it. The sockets stay open meanwhile, and callers wait in them.
    systemctl try-restart xrcmd.service || :
  fi
fi

%preun
if [ "$1" -eq 0 ]; then
  systemctl --quiet disable %{units} || :
  if [ -d /run/systemd/system ]; then systemctl stop %{units} || :; fi
fi

%postun
if [ "$1" -eq 0 ] && [ -d /run/systemd/system ]; then systemctl daemon-reload || :; fi
