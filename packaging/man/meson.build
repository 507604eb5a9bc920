# The pages are written from the programs' --help and from the manual, so they cannot fall behind.
if meson.is_cross_build()
  warning('There will be no man pages, since the programs cannot run here')
  man_pages = []
  subdir_done()
endif

page_sources = {'railyard.yaml.5': files('../../docs/configuration.md')}
foreach program : programs
  page_sources += {program.name() + (program.name() == 'railyardd' ? '.8' : '.1'): program}
endforeach

write_page = find_program('write_page.py')
man_pages = []
foreach page, source : page_sources
  man_pages += custom_target(
    input: source,
    output: page,
    command: [write_page, meson.project_version(), '@INPUT@', '@OUTPUT@'],
    install: true,
    install_dir: get_option('mandir') / 'man' + page.split('.')[-1],
  )
endforeach
